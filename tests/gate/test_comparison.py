"""Comparing the answers of two releases."""

from enginesmith.gate.comparison import compare_answers
from enginesmith.gate.report import Check, GroupResult, Report, RuntimeReport, Sample


def report(**runtimes):
    """Each runtime has its answers by prompt. A capital letter has a regret of 0.02."""

    def judged(answers):
        samples = [
            Sample(
                id="plain/1",
                prompt=prompt,
                prompt_tokens=1,
                pieces=list(text),
                regrets=[0.02 * letter.isupper() for letter in text],
            )
            for prompt, text in answers.items()
        ]
        check = Check(name="plain", status="passed", detail="", samples=samples)
        return RuntimeReport.model_construct(
            advisory=False, groups=[GroupResult(name="base", checks=[check])]
        )

    return Report.model_construct(runtimes={name: judged(each) for name, each in runtimes.items()})


def test_answers_are_paired_by_request_in_a_shared_runtime():
    old = report(
        cpp={"same": "other"}, openai={"same": "abc", "cut": "abc", "tie": "abc", "old": "a"}
    )
    new = report(openai={"same": "abc", "cut": "ab", "tie": "aXy", "new": "a"})
    compared = compare_answers(old, new)
    assert (compared.old_runtime, compared.compared, compared.identical) == ("openai", 3, 2)
    assert (compared.old_max_regret, compared.new_max_regret) == (0, 0.02)
    (found,) = compared.different
    assert (found.prompt, found.token, found.old, found.new, found.regret) == (
        "tie",
        2,
        "abc",
        "aXy",
        0.02,
    )
