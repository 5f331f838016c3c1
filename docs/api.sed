# Doxygen reads each header through this script, which keeps every line's number.

# The comment that opens a header describes the file.
1,/^[^/]/s|^// |/// |
s|^#pragma once$|/// \\file|

# Doxygen neither lists nor checks the contents of a file or a namespace that has no comment. So
# each gets an invisible one.
$s|$|\
/** \\file */|
s|^namespace |/** \\details \&zwj; */ namespace |

# Nor does it check a class without members, so each gets a private one.
/^ *struct /s|{};|{ private: int member; };|
/^ *class /s|{};|{ int member; };|
