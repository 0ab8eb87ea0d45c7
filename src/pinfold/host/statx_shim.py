"""A library of one function, without which `ls` and `stat` fail under Debian 12's runsc.

Since version 9.1, coreutils calls statx with AT_NO_AUTOMOUNT, which that gVisor takes for an
error. Preloaded, this drops the flag. It is written out here so that Pinfold needs no compiler.
"""

from __future__ import annotations

import struct

# int statx(a, b, flags, d, e) { return syscall(SYS_statx, a, b, flags & ~AT_NO_AUTOMOUNT, d, e); }
_X86_64 = (
    "4d89c1",  # mov r9, r8
    "4989c8",  # mov r8, rcx
    "89d1",  # mov ecx, edx
    "80e5f7",  # and ch, ~0x08
    "4889f2",  # mov rdx, rsi
    "4889fe",  # mov rsi, rdi
    "bf4c010000",  # mov edi, 332
    "ff25",  # jmp [rip + the four bytes that follow]
)
_NAMES = b"\0statx\0syscall\0"
# Where each part is in the file. The file is mapped twice: to run, and one page on to be written.
_HASH, _SYMBOLS, _STRINGS, _RELOCATION, _CODE, _SLOT, _DYNAMIC, _END = (
    0x120, 0x140, 0x190, 0x1A0, 0x1C0, 0x1E0, 0x1F0, 0x280
)  # fmt: skip
_PAGE = 0x1000
_ET_DYN, _EM_X86_64, _R_X86_64_GLOB_DAT, _GLOBAL_FUNCTION = 3, 62, 6, 0x12
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_RUN, _WRITE = 5, 6


def build() -> bytes:
    code = bytes.fromhex("".join(_X86_64))
    code += struct.pack("<i", _PAGE + _SLOT - (_CODE + len(code) + 4))
    segments = [
        _segment(_PT_LOAD, _RUN, 0, 0, _SLOT),
        _segment(_PT_LOAD, _WRITE, _SLOT, _PAGE + _SLOT, _END - _SLOT),
        _segment(_PT_DYNAMIC, _WRITE, _DYNAMIC, _PAGE + _DYNAMIC, _END - _DYNAMIC),
        _segment(_PT_GNU_STACK, _WRITE, 0, 0, 0),
    ]
    header = b"\x7fELF\2\1\1".ljust(16, b"\0") + struct.pack(
        "<HHIQQQIHHHHHH", _ET_DYN, _EM_X86_64, 1, 0, 64, 0, 0, 64, 56, len(segments), 64, 0, 0
    )
    defined = struct.pack("<IBBHQQ", _NAMES.index(b"statx"), _GLOBAL_FUNCTION, 0, 1, _CODE, 0)
    wanted = struct.pack("<IBBHQQ", _NAMES.index(b"syscall"), _GLOBAL_FUNCTION, 0, 0, 0, 0)
    # DT_HASH, STRTAB, SYMTAB, RELA, RELASZ, RELAENT, STRSZ and SYMENT are the tags 4 to 11.
    values = (_HASH, _STRINGS, _SYMBOLS, _RELOCATION, 24, 24, len(_NAMES), 24)
    parts = {
        0: header + b"".join(segments),
        _HASH: struct.pack("<6I", 1, 3, 1, 0, 0, 0),  # One bucket, which holds symbol 1.
        _SYMBOLS: bytes(24) + defined + wanted,
        _STRINGS: _NAMES,
        _RELOCATION: struct.pack("<QIIq", _PAGE + _SLOT, _R_X86_64_GLOB_DAT, 2, 0),
        _CODE: code,
        _DYNAMIC: b"".join(struct.pack("<QQ", *entry) for entry in enumerate(values, 4)),
    }
    image = bytearray(_END)
    for at, part in parts.items():
        image[at : at + len(part)] = part
    return bytes(image)


def _segment(kind: int, rights: int, offset: int, address: int, size: int) -> bytes:
    alignment = _PAGE if kind == _PT_LOAD else 8
    return struct.pack("<IIQQQQQQ", kind, rights, offset, address, address, size, size, alignment)
