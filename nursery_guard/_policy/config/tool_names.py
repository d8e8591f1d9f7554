"""What other agent tools call their tools. Every name here is in lower case."""

MAIN_TOOLS = {
    "read": ("read",),
    "write": ("edit", "write"),
    "shell": ("bash", "shell"),
    "network": ("webfetch",),
}
"""To deny one of these is to deny that kind of access."""
OTHER_TOOLS = {
    "read": ("grep", "glob", "list", "ls", "notebookread"),
    "write": ("multiedit", "notebookedit", "patch", "apply_patch"),
    "shell": ("powershell",),
    "network": ("websearch",),
}
TASK = "task"
"""The tool that starts other agents."""
NO_ACCESS = "todowrite"
"""Stands for every tool that bears on no kind of access."""
KNOWN_TOOLS = frozenset({TASK, NO_ACCESS}).union(*MAIN_TOOLS.values(), *OTHER_TOOLS.values())

# For each tool: Gemini CLI's names for it, then Copilot's, then those of other programs.
_OTHER_NAMES = {
    "read": ("read_file read_many_files", "view readfile"),
    "grep": (
        "grep_search search_file_content",
        "search codebase usages changes problems textsearch searchresults",
    ),
    "glob": ("", "filesearch findtestfiles"),
    "list": ("list_directory", "listdirectory"),
    "edit": ("replace", "editfiles str_replace str_replace_editor"),
    "write": ("write_file", "create createfile createdirectory"),
    "notebookedit": ("", "editnotebook"),
    "bash": ("run_shell_command", "execute runcommands runinterminal"),
    "webfetch": ("web_fetch", "web fetch"),
    "websearch": ("google_web_search", "githubrepo", "web_search codesearch"),
    TASK: ("invoke_agent", "agent custom-agent runsubagent", "subagent"),
    NO_ACCESS: (
        "write_todos ask_user activate_skill save_memory",
        "todo todos think testfailure terminalselection terminallastcommand getterminaloutput",
        "todoread skill question askuserquestion exitplanmode lsp doom_loop external_directory",
        "bashoutput killshell slashcommand enterplanmode toolsearch sendmessage",
        "taskcreate taskget tasklist taskupdate taskoutput taskstop",
    ),
}
_USUAL_NAME = {
    name: usual for usual, names in _OTHER_NAMES.items() for name in " ".join(names).split()
} | {"all": "*"}


def usual_name(written: str) -> str:
    """The name in `KNOWN_TOOLS` for this tool, if there is one."""
    name = written.lower()
    group, _, member = name.partition("/")  # Copilot has names such as edit/editFiles
    if group in ("read", "search", "edit", "web", "agent") or member == "*":
        return _USUAL_NAME.get(group, group if group in KNOWN_TOOLS else name)
    if group in ("execute", "runcommands"):  # of which only some members run any command
        return _USUAL_NAME.get(member or group, name)
    return _USUAL_NAME.get(name, name)


def is_from_a_server(name: str) -> bool:
    """Whether an unknown name is an MCP server's or an extension's. No agent here has those."""
    return name.startswith("mcp") or "/" in name or "*" in name
