"""The kernel's part of the network guard, on Linux. It sees native code, and children that ignore the proxy.

A seccomp filter makes each `connect` of a whole process tree wait for one `supervisor`, a process that needs no lock
of the agent's. Each session links itself to it, and says in a shared `table` whose work each thread is doing.
Start with `capture.supervision`. The supervisor imports only the standard library, `seccomp` and `table`.
"""
