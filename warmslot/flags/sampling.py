"""The flags that set the default sampling. Their ranges are those of a request's fields, and one check serves both."""

from warmslot.flags import values
from warmslot.flags.kinds import Option
from warmslot.flags.values import integer, number, switch

SAMPLING = (
    Option("-s --seed N", "seed", integer(), "seed; -1 draws one for each request"),
    Option("--samplers NAMES", "samplers", values.sampler_names, "samplers in order, separated by semicolons"),
    Option("--sampler-seq --sampling-seq LETTERS", "samplers", str, "the same in letters, such as edskypmxt"),
    Option("--temp --temperature X $TEMPERATURE", "temperature", number(), "temperature; 0 is greedy"),
    Option("--dynatemp-range X", "dynatemp_range", number(), "how far entropy moves the temperature"),
    Option("--dynatemp-exp X", "dynatemp_exponent", number(), "exponent of that entropy"),
    Option("--top-k N $", "top_k", integer(), "keep the N likeliest tokens; 0 is off"),
    Option("--top-p X $", "top_p", number(), "keep this much probability; 1 is off"),
    Option("--min-p X $", "min_p", number(), "keep tokens at least this share as likely as the best"),
    Option("--typical --typical-p X", "typical_p", number(), "locally typical sampling; 1 is off"),
    Option("--top-nsigma --top-n-sigma X", "top_n_sigma", number(), "keep logits within X deviations of the best"),
    Option("--xtc-probability X", "xtc_probability", number(), "chance of excluding the top choices"),
    Option("--xtc-threshold X", "xtc_threshold", number(), "probability that makes a token a top choice"),
    Option("--repeat-last-n N", "repeat_last_n", integer(), "tokens that penalties look back on; -1 is all"),
    Option("--repeat-penalty X $", "repeat_penalty", number(), "scales the logits of seen tokens; 1 is off"),
    Option("--presence-penalty X $", "presence_penalty", number(), "subtracted once from a seen token"),
    Option("--frequency-penalty X $", "frequency_penalty", number(), "subtracted for each time a token was seen"),
    Option("--dry-multiplier X", "dry_multiplier", number(), "penalty for repeated sequences (DRY); 0 is off"),
    Option("--dry-base X", "dry_base", number(), "its growth with each token of the repeat"),
    Option("--dry-allowed-length N", "dry_allowed_length", integer(), "length of a repeat that goes free"),
    Option("--dry-penalty-last-n N", "dry_penalty_last_n", integer(), "tokens that DRY looks back on; -1 is all"),
    Option(
        "--dry-sequence-breaker TEXT",
        "dry_sequence_breakers",
        values.sequence_breaker,
        "text that ends a repeat, in place of the default ones, or none; may be repeated",
        repeats=True,
    ),
    Option(
        "--adaptive-target X",
        "adaptive_target",
        number(),
        "probability that adaptive_p aims at, if --samplers names it; negative is off",
    ),
    Option("--adaptive-decay X", "adaptive_decay", number(), "how slowly it forgets the tokens that it chose"),
    Option("--mirostat N", "mirostat", integer(), "Mirostat version 1 or 2; 0 is off"),
    Option("--mirostat-lr X", "mirostat_eta", number(), "its learning rate"),
    Option("--mirostat-ent X", "mirostat_tau", number(), "its target entropy"),
    Option(
        "-l --logit-bias ID+BIAS",
        "logit_bias",
        values.logit_bias,
        "add to a token's logit, as in 15043+1 or 15043-inf; may be repeated",
        repeats=True,
    ),
    Option("--ignore-eos", "ignore_eos", switch, "never sample an end-of-generation token"),
)
