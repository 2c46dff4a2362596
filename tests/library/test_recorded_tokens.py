import json

import pytest
import recorded

RECORDED = json.loads(recorded.FILE.read_bytes())


@pytest.mark.parametrize("name", sorted({*recorded.CALLS, *RECORDED}))
def test_a_call_gives_the_tokens_that_it_always_gave(name):
    assert recorded.CALLS[name]() == RECORDED[name]
