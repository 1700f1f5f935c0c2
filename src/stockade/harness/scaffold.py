"""The agent `stockade/lean`: Inspect's `react` with a short prompt, a shell that keeps its state, and short output."""

from inspect_ai.agent import Agent, AgentAttempts, AgentPrompt, AgentSubmit, agent, react
from inspect_ai.tool import ToolDef
from inspect_ai.util import sandbox as sandbox_named

from stockade.spec.cell.cell import LEAN_SHELL

LEAN = "stockade/lean"
PROMPT = "Do the task with the bash tool, then call submit with only the answer. Keep your commands' output short."

# Each call is a process of its own, so a command that hangs or exits cannot take the shell with it. What a shell would
# remember is saved as the call ends. It goes in /dev/shm, which is writable in any image and is no task's own folder.
# It starts no program, which the sensors would take for the agent's.
_SHELL = r"""
unset __shell
__saved=/dev/shm/.shell-$EUID __command=$1 __inherited=$(compgen -e); shift
__known=" $(compgen -v) PIPESTATUS FUNCNAME BASH_REMATCH "; __known=${__known//$'\n'/ }
__save() {
    set +eux; local IFS=$' \t\n' __name
    printf 'cd %q\n' "$PWD"; umask -p; export -p; declare -f
    for __name in $__inherited; do [[ -v $__name ]] || echo "unset $__name"; done
    for __name in $(compgen -v); do
        [[ $__name == __* || $__name == IFS || $__known == *" $__name "* ]] || declare -p "$__name"
    done
}
__level=$SHLVL; [ -f "$__saved" ] && . "$__saved" 2>/dev/null; SHLVL=$__level
trap '{ __save >"$__saved"; } 2>/dev/null' EXIT
exec 2>&1
eval "$__command"
"""


@agent
def lean(
    instructions: str | None = None,
    attempts: int | AgentAttempts = 1,
    timeout: int = 180,
    max_output: int = 8000,
    user: str | None = None,
    sandbox: str | None = None,
) -> Agent:
    """A small agent for tasks that need only a shell.

    Args:
        instructions: The task's own system prompt, which goes before the agent's two sentences.
        attempts: How many answers may be submitted.
        timeout: Seconds for one command.
        max_output: Bytes of a command's output that the model sees. The middle is cut.
        user: Who runs the commands. Default: the service's own user.
        sandbox: The service in which they run. Default: the default one.
    """
    for name, value in {"timeout": timeout, "max_output": max_output, "attempts": attempts}.items():
        if not isinstance(value, AgentAttempts) and (type(value) is not int or value < 1):
            raise ValueError(f"`{name}` must be a whole number above zero, not {value!r}")

    async def bash(command: str) -> str:
        # The script travels in the environment, so that the evidence and `ps` show little but the command.
        words, env = [*LEAN_SHELL, command], {"__shell": _SHELL}
        result = await sandbox_named(sandbox).exec(words, env=env, timeout=timeout, user=user)
        return result.stderr + result.stdout + (f"\n[exit {result.returncode}]" if result.returncode else "")

    description = f"Run a command, for up to {timeout} s. The directory, variables and functions persist."
    return react(
        prompt=AgentPrompt("\n\n".join(filter(None, [instructions, PROMPT])), None, None, None),
        tools=[ToolDef(bash, "bash", description, {"command": "The command."}, max_output=max_output)],
        attempts=attempts,
        # Left in place, a submission keeps each request a prefix of the next, which is what a provider's cache needs.
        submit=AgentSubmit(answer_only=True, keep_in_messages=True),
        on_continue="Go on, or call submit.",
    )
