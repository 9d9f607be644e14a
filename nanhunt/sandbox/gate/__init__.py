"""The gate: the kernel stops each system call that could reach outside the job, and asks first.

`syscalls` lists those calls and `seccomp` has the kernel stop them. `ptrace` and `notification` are
two ways to be asked. `keeper` answers, by the rules in `connections`, `signals` and `writes`.

It holds back an ordinary script. It is not built against an attacker, who could change a call's
arguments after they were checked.
"""
