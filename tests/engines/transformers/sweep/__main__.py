"""Runs each causal-LM and multimodal class of transformers through the prefix cache.

    python -m engines.transformers.sweep [--without-self-test] [MODEL_TYPE ...]

It exits with 1 after a wrong hit, a needless miss or a crash.
"""

import argparse
import logging
import multiprocessing
import os
import resource
import sys
import traceback
import warnings
from collections import Counter

import transformers
from transformers.models.auto import modeling_auto

from engines.transformers.sweep.trial import FAULTS, Outcome, Verdict, trial
from keyengine.adapters.transformers import cache

MOST_BYTES = 8 << 30
MOST_SECONDS = 120
LISTS = {
    "causal LM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "multimodal": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
}


def as_it_is(fields):
    pass


def as_decoder(fields):
    fields["is_decoder"] = True


def without_windows(fields):
    if kinds := fields.get("layer_types"):
        fields["layer_types"] = [kind.replace("sliding", "full") for kind in kinds]
    else:
        fields["sliding_window"] = None


def cases():
    """Where one setting would have a causal LM refused, it is also tried without."""
    for group, classes in LISTS.items():
        for kind, class_name in classes.items():
            yield group, kind, class_name, as_it_is
    for kind, class_name in LISTS["causal LM"].items():
        config_class = transformers.CONFIG_MAPPING[kind]
        if getattr(config_class, "is_decoder", None) is False:
            yield "as a decoder", kind, class_name, as_decoder
        if getattr(config_class, "sliding_window", None):
            yield "without windows", kind, class_name, without_windows


def in_child(sender, kind, class_name, variant):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    try:
        outcome = trial(kind, getattr(transformers, class_name), variant)
    except Exception:
        outcome = Outcome(Verdict.CRASH, traceback.format_exc(limit=-4))
    sender.send(outcome)


def bounded(*case):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=in_child, args=(sender, *case))
    child.start()
    sender.close()
    try:
        if receiver.poll(MOST_SECONDS):
            return receiver.recv()
        return Outcome(Verdict.CRASH, f"no result in {MOST_SECONDS} s")
    except EOFError:
        return Outcome(Verdict.CRASH, "the process died")
    finally:
        child.kill()
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="by default, all")
    parser.add_argument("--without-self-test", action="store_true", help="the negative control")
    options = parser.parse_args()
    if unknown := set(options.kinds).difference(*LISTS.values()):
        parser.error(f"transformers lists no such causal-LM or multimodal type: {sorted(unknown)}")
    if options.without_self_test:
        cache.check_resuming = lambda model, from_embeds: None
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    # In a forked process, torch fails in the threads that would load weights.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    # The children inherit whatever one run has imported.
    trial("llama", transformers.LlamaForCausalLM, as_it_is)
    counts = Counter()
    for group, kind, class_name, variant in cases():
        if not options.kinds or kind in options.kinds:
            verdict, detail = bounded(kind, class_name, variant)
            counts[group, verdict] += 1
            print(group, kind, verdict, detail, sep="\t", flush=True)
    groups = list(dict.fromkeys(group for group, _ in counts))
    print(f"\ntransformers {transformers.__version__}", *groups, sep=" | ")
    for verdict in Verdict:
        print(verdict, *(counts[group, verdict] for group in groups), sep=" | ")
    return any(verdict in FAULTS for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
