"""The request that SillyTavern 1.19 sends to a llama.cpp server with its default preset."""

import pytest

NAMES = "penalties dry top_n_sigma top_k typ_p tfs_z typical_p xtc top_p min_p temperature adaptive_p"
UNDERSTOOD = {
    **{"prompt": "Once upon a time", "n_predict": 12, "max_tokens": 12, "n": 1, "stop": ["\nUser:"], "stream": False},
    **{"temperature": 1, "top_k": 0, "top_p": 0.95, "min_p": 0.01, "typical_p": 1, "top_n_sigma": 0, "min_keep": 0},
    **{"repeat_penalty": 1.1, "repeat_last_n": 0, "frequency_penalty": 0, "presence_penalty": 0},
    **{"dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": 0},
    **{"dry_sequence_breakers": ["\n", ":", '"', "*"], "xtc_threshold": 0.1, "xtc_probability": 0},
    **{"mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "adaptive_target": -0.01, "adaptive_decay": 0.9},
    **{"samplers": NAMES.split(), "logit_bias": [], "grammar": "", "ignore_eos": False, "cache_prompt": True},
}
FOR_OTHER_SERVERS = {
    **{"model": "", "api_type": "llamacpp", "max_new_tokens": 12, "num_predict": 12, "num_ctx": 8192, "min_tokens": 0},
    **{"typical": 1, "repetition_penalty": 1.1, "rep_pen": 1.1, "rep_pen_range": 0, "rep_pen_slope": 1, "skew": 0},
    **{"top_a": 0, "tfs": 1, "nsigma": 0, "mirostat_mode": 0, "smoothing_factor": 0, "smoothing_curve": 1},
    **{"add_bos_token": True, "ban_eos_token": False, "skip_special_tokens": True, "include_reasoning": True},
    **{"custom_token_bans": "", "banned_strings": [], "stopping_strings": ["\nUser:"], "truncation_length": 8192},
    **{"guidance_scale": 1, "negative_prompt": "", "max_tokens_second": 0, "repetition_penalty_range": 0},
}


@pytest.mark.parametrize("probabilities", [{}, {"logprobs": 10, "n_probs": 10}])
def test_the_default_request_is_served_and_adaptive_p_acts_only_with_a_target(server, probabilities):
    def tokens(**changes):
        body = UNDERSTOOD | FOR_OTHER_SERVERS | probabilities | {"seed": 1, "return_tokens": True}
        return server.json("/completion", body | changes)["tokens"]

    assert tokens() == tokens(samplers=["top_p", "min_p"]) != tokens(adaptive_target=0.5)
