"""What the model reads. Each class is a tool's arguments, and its docstring the description."""

from __future__ import annotations

import inspect
from typing import Annotated, Any, ClassVar

from mcp import types
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pinfold.spec.errors import InvalidError, printable

DEFAULT_TIMEOUT = 120
MAX_TEXT = 16 << 20

_Path = Annotated[str, Field(min_length=1, description="Absolute, or from the workspace.")]
_Offset = Annotated[int, Field(ge=0, lt=2**53, description="The byte to start at.")]
_Timeout = Annotated[float | None, Field(gt=0, le=86400, description="In seconds.")]
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]


class Tool(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    called: ClassVar[str]
    reads_only: ClassVar[bool] = False
    destroys: ClassVar[bool] = True
    executes: ClassVar[bool] = False

    @classmethod
    def parse(cls, arguments: dict[str, Any]) -> Tool:
        try:
            # Some models give null for each argument that they leave out.
            return cls(**{name: value for name, value in arguments.items() if value is not None})
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            takes = f"{cls.called} takes {', '.join(cls.model_fields)}"
            raise InvalidError(f"{printable('; '.join(faults))}. {takes}.") from None

    @classmethod
    def describe(cls, more: str, online: bool) -> types.Tool:
        schema = cls.model_json_schema()
        del schema["title"], schema["description"]
        for field in schema["properties"].values():
            del field["title"]
            if "anyOf" in field:  # Not every model's API takes a union.
                field |= field.pop("anyOf")[0]
                del field["default"]
        return types.Tool(
            name=cls.called,
            description=" ".join([*inspect.cleandoc(cls.__doc__ or "").split(), *more.split()]),
            input_schema=schema,
            annotations=types.ToolAnnotations(
                read_only_hint=cls.reads_only,
                destructive_hint=cls.destroys and not cls.reads_only,
                open_world_hint=cls.executes and online,
            ),
        )


class RunTool(Tool):
    """Run a shell command in a Linux sandbox, and get its output and exit status. Files last from
    call to call, but `cd` and `export` do not. There is no terminal and no input. To leave a server
    running, use `command >/tmp/log 2>&1 &`. Long output is cut to its head and tail.
    """

    called, executes = "run", True

    command: str = Field(max_length=MAX_TEXT, description="For bash, or sh if there is no bash.")
    cwd: str | None = Field(None, description="The directory to run in.")
    timeout: _Timeout = None


class RunCodeTool(Tool):
    """Run code in a Jupyter kernel in the sandbox. Variables and imports last from call to call.
    You get what it prints, the value of its last expression, and its charts as images.
    """

    called, executes = "run_code", True

    code: str = Field(max_length=MAX_TEXT, description="One cell.")
    language: str = Field("python", description="Any that has a kernel in the sandbox.")
    timeout: _Timeout = None
    restart: bool = Field(False, description="Start a new kernel first, with no variables.")


class ReadTool(Tool):
    """Read a file in the sandbox. Text comes exactly as it is, a page at a time. A PNG, JPEG, GIF
    or WebP file comes as an image.
    """

    called, reads_only = "read", True

    path: _Path
    line: int = Field(1, ge=1, lt=2**53, description="The line to start at, counted from offset.")
    lines: int | None = Field(None, ge=1, lt=2**31, description="The most lines to read.")
    offset: _Offset = 0


class ReadOutputTool(Tool):
    """Read what was cut from another tool's output, a page at a time. The note at the cut gives the
    id and the offset.
    """

    called, reads_only = "read_output", True

    id: int = Field(description="From the note.")
    offset: _Offset = 0


class WriteTool(Tool):
    """Create or replace a text file in the sandbox, with any missing folders. To change part of a
    file, use patch.
    """

    called = "write"

    path: _Path
    content: str = Field(max_length=MAX_TEXT, description="The whole file.")


class PatchTool(Tool):
    """Edit, add, move or delete files in the sandbox's workspace with a diff. All of it applies, or
    none. Line numbers may be wrong, but context lines must match exactly.
    """

    called = "patch"

    diff: str = Field(
        max_length=MAX_TEXT,
        description="A unified diff or a `*** Begin Patch` block, with paths from the workspace.",
    )


class ListTool(Tool):
    """List a folder in the sandbox. Folders end in /, and files have their size in bytes."""

    called, reads_only = "list", True

    path: _Path = "."
    offset: int = Field(0, ge=0, lt=2**53, description="How many entries to skip.")


class SnapshotTool(Tool):
    """Save the sandbox's files as they are now, to roll back to or compare with. Take one before a
    risky step. A snapshot lasts only for this session.
    """

    called, destroys = "snapshot", False

    name: _Name | None = Field(None, description="It replaces an earlier one of that name.")
    live: bool = Field(
        False, description="Also save processes and variables, if it runs on gVisor."
    )


class RollbackTool(Tool):
    """Put the sandbox's files back as a snapshot has them, undoing every change since, whoever made
    it. Unless the snapshot is live, every process ends, and run_code's variables are lost.
    """

    called = "rollback"

    snapshot: _Name = Field(description="The name that the snapshot tool gave.")


class ChangesTool(Tool):
    """List the files that were added, changed or removed since the sandbox started or was last
    rolled back. Paths in the workspace are relative, and come first.
    """

    called, reads_only = "changes", True

    since: _Name | None = Field(None, description="Compare with this snapshot instead.")


ALL = tuple(Tool.__subclasses__())  # In the order in which they are defined.
