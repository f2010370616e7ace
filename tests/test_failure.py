import pytest

from proxy.failure import Failure

VLLM = "This model's maximum context length is 100 tokens"


@pytest.mark.parametrize(
    ("error", "beginning"),
    [
        ({"message": f"{VLLM}. However, you requested 120 tokens"}, "prompt is too long: 120 tokens > 100 maximum. "),
        ({"message": f"{VLLM} and your request has 10 input tokens"}, f"prompt is too long. {VLLM}. "),
        ({"message": "no", "code": "context_length_exceeded"}, "prompt is too long. This model's maximum context"),
    ],
)
def test_a_full_context_gets_the_words_that_clients_know_and_only_true_numbers(error, beginning):
    failure = Failure.reported({"error": error}, 422)
    assert failure.message.startswith(beginning) and failure.message.endswith(error["message"])
    assert (failure.status, failure.fields) == (422, error)
