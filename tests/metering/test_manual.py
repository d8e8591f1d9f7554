import pytest

from tests.helpers import PROJECT, doc_examples
from tests.metering.provider import Provider


@pytest.mark.parametrize("page", ["README.md", "docs/meter.md"])
def test_the_metered_example_is_charged_what_was_billed(page, monkeypatch, capsys):
    examples = doc_examples(PROJECT / page)
    (example,) = [each for each in examples if __file__.endswith(each["elsewhere"] or "?")]
    provider = Provider(output=1)
    with provider.serve() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "made-up")
        exec(compile(example["code"], page, "exec"), {"__name__": "__main__"})
    answer, usd = capsys.readouterr().out.split()
    assert (answer, float(usd)) == ("word", pytest.approx(provider.usd))
