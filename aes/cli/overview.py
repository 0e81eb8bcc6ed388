"""What `aes --help` says. Loading click and the commands would take longer than all the rest."""

COMMANDS = {
    "init": "Start a project.",
    "run": "Run the cases and judge them.",
    "record": "Record what is missing or stale, and judge it.",
    "validate": "Check the settings and case files.",
    "diff": "Compare two runs.",
    "compare": "Try another model, agent or setting against the current one.",
    "baseline": "Keep the results that later runs are compared with.",
    "show": "Show one case's transcript, tool calls and verdicts.",
    "history": "Show pass rate, cost and latency over time.",
    "report": "Report a stored run in any format.",
    "recordings": "Look at the recordings, or remove them.",
    "mutate": "Find the wrong answers that the checks would miss.",
    "faults": "See what the agent does when calls fail.",
    "redact": "Hide today's secrets in stored recordings and history.",
    "review": "Judge the answers that await a person.",
    "calibrate": "Measure judge models against people's labels.",
    "promote": "Turn a recorded simulation into a scripted case.",
    "import": "Turn logs and traces into cases.",
    "merge": "Join the reports of a run's shards.",
    "version": "Print the version.",
}
"""Each is the `command` of a module in this package."""

OVERVIEW = """\
Usage: aes [OPTIONS] COMMAND [ARGS]...

  Record an LLM agent once, replay it offline, and catch its regressions.

Options:
  --project DIR  Run as if started in DIR.
  --version      Show the version and exit.
  -h, --help     Show this message and exit. It also works after a command.

Commands:
""" + "\n".join(f"  {name:12}{summary}" for name, summary in COMMANDS.items())
