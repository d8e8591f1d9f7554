import pytest
from hypothesis import given
from hypothesis import strategies as st

from nursery_guard.notices import Notice, NoticeError, parse_notices

WRITTEN = """<task-notification>
<task-id>calm-teal-heron</task-id>
<status>completed</status>
<summary>a &lt; b</summary>
<remaining>2</remaining>
</task-notification>"""
NOTICE = Notice(task_id="calm-teal-heron", status="completed", summary="a < b", remaining=2)

pieces = st.sampled_from([WRITTEN, "</summary>", "&amp;", "&#0;", "\r\n", " ", "\0", "\ud800"])
texts = st.lists(pieces | st.text(max_size=3), max_size=4).map("".join)
optional = st.none() | texts
notices = st.builds(
    Notice,
    task_id=texts,
    status=optional,
    summary=optional,
    title=optional,
    error=optional,
    remaining=st.none() | st.integers(0, 10**6),
)


def test_the_written_form():
    assert str(NOTICE) == WRITTEN
    assert str(Notice(type="all-complete")).splitlines()[1:-1] == ["<type>all-complete</type>"]


@given(st.lists(notices, max_size=3))
def test_no_text_can_close_a_tag_or_forge_a_notice(written):
    text = "\nsome words\n".join(map(str, written))
    assert parse_notices(text.encode().decode()) == written


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + WRITTEN.replace("\n", " \r\n\r\n\t"),
        WRITTEN.replace("\n", ""),
        WRITTEN.replace("completed", "\n  completed\n").replace("&lt;", "&#x3c;"),
        WRITTEN.replace("<summary>", "<other>x</other><summary>"),
        f"<task-notification><task-id>cut off {WRITTEN} <task-notification><task-id>x</task-id>",
    ],
)
def test_a_notice_as_other_tools_write_it(text):
    assert parse_notices(text) == [NOTICE]


def test_tags_in_another_tools_unescaped_summary_are_text():
    body = "<task-id>a</task-id><summary><status>failed</status></summary><remaining>?</remaining>"
    [notice] = parse_notices(f"<task-notification>{body}</task-notification>")
    assert notice == Notice(task_id="a", summary="<status>failed</status>")


def test_which_statuses_are_ends():
    ends = "completed failed stopped timeout complete error cancelled Killed"
    assert all(Notice(task_id="a", status=status).ended for status in ends.split())
    assert not any(Notice(task_id="a", status=status).ended for status in ("running", "", None))


def test_there_is_a_size_limit():
    with pytest.raises(NoticeError, match="20,000,000"):
        parse_notices("x" * 20_000_001)
