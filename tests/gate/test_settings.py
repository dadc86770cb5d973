import pytest
from pydantic import ValidationError

from enginesmith.engine.info import Limits
from enginesmith.errors import InputError
from enginesmith.gate.settings import GateSettings, check_prompts, identity

LIMITS = Limits(max_batch_size=1, max_input_len=4, max_seq_len=8, max_num_tokens=8)


@pytest.mark.parametrize("section", [{"prompts": "hi"}, {"prompts": [1, 2]}, {"tolerance": 100}])
def test_a_bad_section_is_refused(section):
    with pytest.raises(ValidationError):
        GateSettings(**section)


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"suite": "none"}, "would check nothing"),
        ({"prompts": ["hi"]}, "no tokenizer"),
        ({"prompts": [[1], [1, 128]]}, "prompt 2 holds token id 128"),
        ({"prompts": [[1] * 5]}, "takes at most 4"),
    ],
)
def test_prompts_that_cannot_run_are_refused(section, words):
    with pytest.raises(InputError, match=words):
        check_prompts(GateSettings(**section), 128, LIMITS, has_tokenizer=False)


def test_identity_holds_only_what_can_change_a_verdict():
    same = GateSettings(runtimes=["cpp", "python", "cpp"], timeout_seconds=5)
    assert identity(same) == identity(GateSettings()) != identity(GateSettings(max_new_tokens=8))
