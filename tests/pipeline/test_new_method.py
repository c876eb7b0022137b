"""A method is one module and one line, as docs/contributing.md says. This one takes its loss from TRL."""

import sys

import pytest
import zygote

from tunegate import methods
from tunegate.config.methods import METHODS
from tunegate.registry.version import VersionFolder

DYNAMIC_FINE_TUNING = """
from tunegate.methods.sft import SCRIPT, answer_pair, describe, load, pin, renderer, row_scores, score


def make_recipe(job, device, group):
    from tunegate.methods.chat.trl_losses import TrlObjective
    from tunegate.methods.chat.recipe import chat_recipe

    class Dynamic(TrlObjective):
        trainer_name = "SFT"

        def options(self):
            return {"loss_type": "dft"}

        def rows(self, record):
            [example] = record.examples
            labels = [token if trained else -100 for token, trained in zip(example.tokens, example.trained)]
            return [{"input_ids": example.tokens, "labels": labels}]

    return chat_recipe(job, device, group, objective=Dynamic)
"""


@pytest.mark.slow
def test_a_new_method_is_resumed_stopped_early_gated_promoted_and_exported(promoted, monkeypatch, request):
    promoted.write("methods/dft.py", DYNAMIC_FINE_TUNING)
    place = str(promoted.root / "methods")
    found_there = f"import tunegate.methods; tunegate.methods.__path__.append({place!r})\n"
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, place])
    request.addfinalizer(lambda: sys.modules.pop("tunegate.methods.dft", None))
    monkeypatch.setitem(METHODS, "dft", METHODS["sft"])
    train = "{max_steps: 40, learning_rate: 0.003, checkpoint_steps: 20, early_stopping: {patience: null}}"
    promoted.set(method="dft", start_from="champion", train=train, gate="{min_improvement: -10, retention: null}")

    monkeypatch.setenv(zygote.PRELUDE, found_there + zygote.stopping_in_step(25))
    with pytest.raises(Exception, match="Interrupted"):
        promoted.run()
    monkeypatch.setenv(zygote.PRELUDE, found_there)
    outcome = promoted.run()
    assert (outcome.outcome, outcome.version, outcome.training.resumed_from) == ("promoted", 2, 20), outcome.reasons
    curves = VersionFolder(outcome.path).curves()
    assert (max(curves.losses) < 0.37, len(curves.watched)) == (True, 10)  # this loss is -p log p, at most 1/e
    assert promoted.json("export", "--format", "merged", "--out", str(promoted.root / "out"))["version"] == 2
