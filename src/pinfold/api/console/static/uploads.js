// Uploading files. Only the server knows whether a name is free, so it is asked for each.

import { execdPath, request } from "./api.js";
import { counted, printable } from "./format.js";
import { confirm, toast } from "./ui.js";

const names = (files) => files.map(({ name }) => printable(name)).join(", ");

function send(id, folder, file, replaces) {
  const body = new FormData();
  body.append("metadata", JSON.stringify({ path: `${folder.replace(/\/$/, "")}/${file.name}` }));
  body.append("file", file, "file");
  return request("POST", execdPath(id, "/files/upload"), { body, headers: replaces ? {} : { "If-None-Match": "*" } });
}

/** It tells the user how each file fared. `changed` is awaited when the folder may have. */
export async function upload(id, folder, files, changed) {
  const arrived = [], taken = [], failures = [];
  async function sendAll(some, replaces) {
    for (const file of some) {
      try {
        await send(id, folder, file, replaces);
        arrived.push(file);
      } catch (error) {
        if (error.code === "ALREADY_EXISTS" && !replaces) taken.push(file);
        else failures.push(`${names([file])} did not arrive: ${printable(error.message)}`);
      }
    }
    await changed();
  }
  await sendAll(files, false);
  const question = `Replace ${counted(taken.length, "file")}?`;
  if (taken.length && (await confirm(question, `This folder already has ${names(taken)}.`, "Replace"))) await sendAll(taken, true);
  if (failures.length) toast([arrived.length ? `Uploaded ${names(arrived)}.` : "Nothing was uploaded.", ...failures].join(" "), "bad");
  else if (arrived.length) toast(`Uploaded ${arrived.length > 3 ? counted(arrived.length, "file") : names(arrived)}`);
}
