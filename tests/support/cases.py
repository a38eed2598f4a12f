"""Requests for the tiny targets whose answers must equal a plain server's."""

from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

from bench.tiny_models import ALPHABET, CONTEXT
from tests.support.serving import random_prompt

PROMPT = random_prompt(9)
_LOGPROBS = dict(return_logprob=True, top_logprobs_num=3, token_ids_logprob=[2, 5])
_NO_SPECIALS = dict(logit_bias={"0": -100, "1": -100})


def _users_processor():
    """Defined in a function, so that it is sent by value. It declares nothing about drafts."""
    from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor

    class Banning(CustomLogitProcessor):
        def __call__(self, logits, custom_param_list=None):
            for row, params in enumerate(custom_param_list):
                logits[row, params["banned"]] = -float("inf")
            return logits

    return Banning.to_str()


FEATURES = {
    "free": {},
    "frequency penalty": dict(frequency_penalty=0.7),
    "presence penalty": dict(presence_penalty=1.5),
    "repetition penalty": dict(repetition_penalty=1.8),
    "rewarded repeats": dict(frequency_penalty=-0.4),
    "logit bias": dict(logit_bias={"3": 1.5, "6": -100}),
    "min_new_tokens": dict(min_new_tokens=7, ignore_eos=False, logit_bias={"0": 100}),
    "eos": dict(ignore_eos=False, logit_bias={"0": 2.0}),
    "regex": dict(regex="(ab|cd){6}e?", ignore_eos=False),
    "regex and penalty": dict(regex="[a-f]{25}", frequency_penalty=0.5, ignore_eos=False),
    "logprobs": dict(request=_LOGPROBS),
    "logprobs under a penalty": dict(request=_LOGPROBS, presence_penalty=1.0),
    "streamed": dict(request=dict(stream=True)),
    "seeded": dict(temperature=1.0, sampling_seed=5),
    "seeded and truncated": dict(temperature=1.3, top_k=6, top_p=0.9, min_p=0.02, sampling_seed=6),
    "seeded with logprobs": dict(temperature=0.6, sampling_seed=7, request=_LOGPROBS),
    "stock processor": dict(
        custom_params={"token_ids": [4, 5]},
        request=dict(custom_logit_processor=DisallowedTokensLogitsProcessor.to_str()),
    ),
    "user's processor": dict(
        custom_params={"banned": [6, 7]}, request=dict(custom_logit_processor=_users_processor())
    ),
    "to the context limit": dict(prompt=random_prompt(CONTEXT - 40), tokens=39),
}


def stop_cases(free_ids):
    """A stop token, a stop string and the length cap at each of the first places of an answer."""
    text = "".join(ALPHABET[token] for token in free_ids)
    cases = []
    for place in range(1, 12):
        streamed = dict(stream=place % 2 == 0)
        cases += [
            dict(stop_token_ids=[free_ids[place]], ignore_eos=False, request=streamed),
            dict(stop=text[place : place + 3], request=streamed),
            dict(stop=text[place : place + 2], tokens=place + 1, no_stop_trim=True),
            dict(tokens=place),
        ]
    return [dict(prompt=PROMPT, **_NO_SPECIALS) | case for case in cases]


def record(client):
    """The plain server's answers, by feature, and the stop cases with theirs."""
    features = {name: client.generate(**dict(prompt=PROMPT) | case) for name, case in FEATURES.items()}
    stops = stop_cases(client.generate(PROMPT, **_NO_SPECIALS)["output_ids"])
    return features, stops, client.generate_all(stops)
