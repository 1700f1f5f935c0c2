"""How a cell differs from Docker: each sentence of the manual, and the differences that it covers."""

HUNG_UP = " after a hang-up"
EVERYWHERE = {
    "Writing to a setuid or setgid file clears that bit, even for root.": (
        r"[fl]?stat .* -> \('-(?=.{0,8}[sS]).{9}'(.*) but \('-.{9}'\1"
    ),
}
UNDER_GVISOR = {
    "A call that fails under both can give another error number.": r".* -> E[A-Z]+ but E[A-Z]+",
    "A file that was replaced, or deleted while open, can show one link too many.": (
        r"[fl]?stat .* -> \((.*), (0\) but \(\1, 1|1\) but \(\1, 2)\)"
    ),
    "Once either end of a socket has hung up, later calls on it can give other results.": rf".*{HUNG_UP}",
    "A peek at a Unix stream shows only the first write that waits.": r"peek \d \d+ \(UNIX STREAM\) -> .*",
    "Any user can raise a priority, and can connect to a Unix datagram socket that has another peer.": (
        r"(setpriority .* -> EACCES|connect to .*\(UNIX DGRAM\) -> EPERM) but None"
    ),
}
