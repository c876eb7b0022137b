import pytest

from tunegate import InputError
from tunegate.config.loading import Config, parse_override

MINIMAL = "pipelines:\n  a:\n    model: org/m\n    data:\n      source: x.csv\n"


@pytest.fixture
def load(tmp_path):
    def load(text, name="a", overrides=None):
        path = tmp_path / "pipelines.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Config(path).pipeline(name, overrides)

    return load


def test_only_model_and_source_are_required(load, tmp_path):
    pipeline = load(MINIMAL)
    assert (pipeline.model.id, pipeline.data.source, pipeline.train.lora.rank) == ("org/m", ["x.csv"], 16)
    assert (pipeline.root, pipeline.home) == (tmp_path, tmp_path / ".tunegate")


def test_the_environment_moves_the_state_folder(load, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEGATE_HOME", str(tmp_path / "elsewhere"))
    assert load(MINIMAL).home == tmp_path / "elsewhere"


def test_defaults_lie_under_a_pipeline_and_overrides_on_top(load):
    defaults = "defaults:\n  model: {quantization: nf4}\n  train: {epochs: 5, seed: 1, lora: {rank: 4, alpha: 8}}\n"
    pipeline = load(defaults + MINIMAL + "    train: {seed: 2}\n", overrides={"train.lora.rank": 2, "model": "org/n"})
    train = pipeline.train
    assert (train.epochs, train.seed, train.lora.rank, train.lora.alpha) == (5, 2, 2, 8)
    assert (pipeline.model.id, pipeline.model.quantization) == ("org/n", "nf4")


def test_columns_replace_the_default_columns_whole(load):
    defaults = "defaults:\n  data:\n    columns: {prompt: q, completion: a}\n"
    columns = load(defaults + MINIMAL + "      columns: {messages: m}\n").data.columns
    assert columns.model_dump(exclude_none=True) == {"messages": "m"}


def test_yaml_does_not_reinterpret_words_and_numbers(load):
    text = MINIMAL + "      columns: {prompt: no, completion: 007}\n      forbid: [1.10, 2024-01-02]\n"
    pipeline = load(text + "    train: {learning_rate: 1e-3, epochs: 010}\n")
    assert (pipeline.data.columns.prompt, pipeline.data.columns.completion) == ("no", "007")
    assert pipeline.data.forbid == ["1.10", "2024-01-02"]
    assert (pipeline.train.learning_rate, pipeline.train.epochs) == (0.001, 10)


def test_anchors_and_merge_keys_work(load):
    text = "pipelines:\n  b: &b\n    model: org/m\n    data: {source: x.csv}\n  a:\n    <<: *b\n    model: org/n\n"
    assert (load(text).model.id, load(text).data.source) == ("org/n", ["x.csv"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(MINIMAL.replace("\n", "\r\n").encode(encoding)) == load(MINIMAL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "    train:\n      epoch: 3\n", r'yaml:7: unknown key "train.epoch". Did you mean "epochs"\?'),
        (MINIMAL + "    epochs: 3\n", r'yaml:6: unknown key "epochs". Did you mean "train.epochs"\?'),
        ("defaults:\n  gate: {confidense: 0.9}\n" + MINIMAL, 'yaml:2: unknown key "gate.confidense"'),
        (MINIMAL.replace("source", "sorce"), r'^\S+yaml:5: unknown key "data.sorce". Did you mean "source"\?$'),
        (MINIMAL.replace("x.csv", "{hub: a/b, splt: x}"), 'unknown key "data.source.splt". Did you mean "split"'),
        (MINIMAL + "    train: {epochs: 0}\n", "yaml:6: train.epochs: should be greater than 0"),
        (MINIMAL + "    train: {batch_size: yes}\n", "train.batch_size: should be a valid integer"),
        (MINIMAL + "    train: {learning_rate: nan}\n", "train.learning_rate: should be a finite number"),
        (MINIMAL + "    train: {fsdp: true}\n", "train: fsdp needs 2 or more workers"),
        (MINIMAL + "    train: {fsdp: true, workers: 2}\n", "it needs model.quantization: none"),
        (MINIMAL + "    schedule: 0 3 * * 1\n", "schedule: expected keys below it, as in {cron: …}"),
        (MINIMAL + "    schedule: {cron: 0 3 * * 1,4}\n", "a value that has a comma, put 'quotes'"),
        (MINIMAL + "   train: {}\n", "yaml:6: .* is indented unlike its neighbours"),
        (MINIMAL + "      columns: {prompt: q}\n", "data.columns: name either prompt and completion"),
        (MINIMAL + "      columns: {prompt: [a, b], completion: c}\n", "prompt: should be one column.*under input"),
        (MINIMAL + "      columns: {prompt: q, label: a}\n", "Name the column of the answers under completion"),
        (MINIMAL + "    model: again\n", 'yaml:6: "model" appears twice'),
        (MINIMAL + "\ttrain: {}\n", "yaml:6: not valid YAML"),
        (MINIMAL.replace("x.csv", "!!python/name:os.system"), "yaml:5: tags such as"),
        ("pipelines:\n  a:\n    model: org/m\n", "yaml:2: data.source is required"),
        (MINIMAL.replace("pipelines", "pipeline"), 'yaml:1: unknown key "pipeline". Did you mean "pipelines"'),
        (MINIMAL.replace(" a:", " b:"), 'no pipeline "a". It has: b.'),
        ("", "has no pipeline"),
        ("- a\n", "expected keys and values"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_a_name_cannot_leave_the_state_folder(load):
    with pytest.raises(InputError, match="a pipeline's name is"):
        load(MINIMAL.replace(" a:", " ../a:"), name="../a")


def test_a_wrong_override_is_not_blamed_on_the_file(load):
    with pytest.raises(InputError, match=r'^--set: unknown key "train.epoch"'):
        load(MINIMAL, overrides={"train.epoch": "1"})


@pytest.mark.parametrize(
    "bomb",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)),
        "a: &a [*a]\n",
        "a: " + "[" * 2000 + "]" * 2000,
    ],
    ids=["aliases", "cycle", "nesting"],
)
def test_a_file_that_expands_without_end_is_refused(load, bomb):
    with pytest.raises(InputError, match="limit of 20,000 values or 32 levels"):
        load(bomb)


@pytest.mark.parametrize(
    ("text", "value"),
    [("k=Note: a=b # c", "Note: a=b # c"), ("k=null", None), ("k=[a, b]", ["a", "b"]), ("k='null'", "null")],
)
def test_an_override_is_text_unless_it_looks_like_yaml(text, value):
    assert parse_override(text) == ("k", value)


@pytest.mark.parametrize(("interval", "seconds"), [("90", 90), ("30m", 1800), ("6 h", 21600), ("2w", 1209600)])
def test_an_interval_is_seconds_or_has_a_unit(load, interval, seconds):
    assert load(MINIMAL + f"    schedule: {{interval: {interval}}}\n").schedule.interval == seconds


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("schedule: {cron: 0 3 * *}", "schedule.cron: should have five fields"),
        ("schedule: {cron: 0 25 * * *}", "schedule.cron: bad hour"),
        ("schedule: {cron: 0 3 30 2 *}", "schedule.cron: bad day-of-month"),
        ("schedule: {interval: weekly}", "schedule.interval: should be seconds, or a duration"),
        ("schedule: {interval: 0}", "schedule.interval: should be seconds, or a duration"),
        ("schedule: {interval: 1d, timezone: Lisbon}", "schedule.timezone: should be an IANA time zone"),
        ("schedule: {interval: 1d, cron: 0 3 * * 1}", "schedule: give either cron or interval"),
        ("notify: {events: [promotion]}", "notify.events: should be 'promoted'"),
        ("notify: {url_env: 'slack://secret'}", "notify.url_env: should name an environment variable"),
        ("notify: slack://secret", "notify: expected keys below it"),
    ],
)
def test_a_schedule_or_a_recipient_that_cannot_work_is_refused(load, line, problem):
    with pytest.raises(InputError) as refusal:
        load(f"{MINIMAL}    {line}\n")
    assert f"pipelines.yaml:6: {problem}" in str(refusal.value)
    assert "//secret" not in str(refusal.value)


CHAIN = MINIMAL + "  b:\n    method: dpo\n    start_from: a\n    data: {source: y.csv}\n"


def test_a_pipeline_inherits_what_it_needs_to_continue_another(load):
    own = "      system_prompt: Be brief.\n    train: {epochs: 7, lora: {rank: 4}}\n"
    pipeline = load(CHAIN.replace(MINIMAL, MINIMAL + own), "b")
    assert [each.name for each in pipeline.chain()] == ["a", "b"]
    assert (pipeline.model.id, pipeline.data.system_prompt, pipeline.train.lora.rank) == ("org/m", "Be brief.", 4)
    assert (pipeline.train.epochs, pipeline.train.beta, pipeline.gate.likelihood_drop) == (2, 0.1, 0.5)
    assert load(CHAIN, "b", {"gate.likelihood_drop": None}).gate.likelihood_drop is None


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("a", {"start_from": "b"}, "form a cycle, a → b → a"),
        ("b", {"start_from": "b"}, "write start_from: champion"),
        ("b", {"start_from": "champoin"}, 'Did you mean "champion"'),
        ("b", {"train.beta": None}, "beta: should be a valid number"),
        ("b", {"data.columns": {"chosen": "x"}}, "both chosen and rejected"),
        ("a", {"train.beta": 0.2}, "beta has no effect on the method sft"),
        ("a", {"gate.metric": "preference_accuracy"}, "a metric of another method"),
        ("a", {"method": "ppo"}, "should be one of sft, dpo"),
        ("a", {"publish.gguf": "q9"}, "publish.gguf: should be 'f16'"),
        ("a", {"publish.hub": "https://example.invalid/a/b"}, "should be a repository's id"),
        ("a", {"publish": {}}, "at least one of"),
    ],
)
def test_a_wrong_method_chain_or_publication_is_refused(load, name, overrides, message):
    with pytest.raises(InputError, match=message):
        load(CHAIN, name, overrides)


def test_a_cycle_in_the_file_is_refused_with_its_line(load):
    with pytest.raises(InputError, match=r"yaml:9: start_from: the pipelines form a cycle, b → a → b"):
        load(CHAIN.replace(MINIMAL, MINIMAL + "    start_from: b\n"), "b")


def test_publish_has_short_forms(load):
    publish = load(MINIMAL + "    publish: {gguf: Q8_0, hub: acme/support}\n").publish
    assert (publish.gguf, publish.hub.repo, publish.hub.private) == (["q8_0"], "acme/support", True)
    assert load(MINIMAL + "    publish: {hub: true}\n").publish.hub.repo is None


WHOLE = "pipelines:\n  p:\n    method: pretrain\n    model: {preset: tiny}\n    data: {source: x.txt}\n"
WHOLE += "  a:\n    start_from: p\n    data: {source: x.csv}\n"


def test_a_method_has_its_own_defaults_and_records_only_its_own_keys(load):
    pipeline = load(WHOLE, "p", {"train.batch_size": 4})
    assert (pipeline.gate.metric, pipeline.train.batch_size, pipeline.train.final_rate) == ("bits_per_byte", 4, 0.1)
    assert ("lora" in pipeline.settings()["train"], "lora" in load(WHOLE).settings()["train"]) == (False, True)
    assert load(WHOLE, "p", {"data.vocab_size": 65}).gate.metric == "loss"
    assert load("defaults: {model: org/m}\n" + WHOLE.replace("{preset: tiny}", "org/n")).model.id is None


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("p", {"train.lora.rank": 4}, "train.lora has no effect on the method pretrain"),
        ("p", {"gate.metric": "exact_match"}, "a metric of another method"),
        ("p", {"model": "org/m"}, "model.preset describes a model to build from scratch"),
        ("p", {"model.preset": None}, "model is required. Name one, or build one"),
        ("p", {"method": "diffusion", "publish.gguf": "f16"}, "publish.gguf has no effect"),
        ("p", {"method": "diffusion", "train.noise": {"levels": "uniform", "shift": 1}}, "apply to logit_normal"),
        ("p", {"data.token_type": "uint16"}, "need data.vocab_size too"),
        ("p", {"data.vocab_size": 65, "publish.gguf": "f16"}, "checked on held-out text"),
        ("a", {"model": "org/m"}, "since the model is the champion of p"),
        ("a", {"method": "diffusion"}, "cannot continue a model of the method pretrain"),
        ("a", {"start_from": "base"}, "model is required"),
        ("a", {"model.dropout": 0.1}, "model.dropout has no effect on the method sft"),
    ],
)
def test_a_key_that_does_not_suit_a_full_model_is_refused(load, name, overrides, message):
    with pytest.raises(InputError, match=message):
        load(WHOLE, name, overrides)


@pytest.mark.parametrize("overrides", [{"model": "./inner"}, {"data.source": "inner"}, {"data.source": "in*"}])
def test_the_state_folder_may_not_be_inside_the_model_or_the_data(load, tmp_path, monkeypatch, overrides):
    (tmp_path / "inner").mkdir()
    assert load(MINIMAL, overrides=overrides)
    monkeypatch.setenv("TUNEGATE_HOME", str(tmp_path / "inner/state"))
    with pytest.raises(InputError, match="state is inside"):
        load(MINIMAL, overrides=overrides)
    assert not any((tmp_path / "inner").iterdir())


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ({"method": "grpo"}, "train.reward should be a metric of answers"),
        ({"method": "grpo", "train__reward": "judge"}, "the metric judge needs a server"),
        ({"method": "classify", "data__schema": "a.json"}, "data.schema has no effect on the method classify"),
        ({"method": "dpo", "data__teacher": {"url": "http://host/v1", "model": "big"}}, "no effect on the method dpo"),
        ({"method": "kto", "train__batch_size": 1}, "takes 2 or more"),
        ({"data__columns": {"prompt": "text"}}, "name either prompt and completion"),
        ({"train__gradients": "bf16"}, "applies with train.lora: false"),
        ({"train__lora": "false", "model__quantization": "nf4"}, "4-bit weights cannot be trained"),
        ({"train__lora": "false", "endpoint__engine": {"vllm": "http://host"}}, "loads only adapters"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(project, overrides, problem):
    with pytest.raises(InputError, match=problem):
        project.pipeline(**overrides)


def test_grpos_reward_and_the_gates_metric_stand_in_for_each_other(project):
    by_gate = project.pipeline(method="grpo", gate__metric="accuracy")
    by_reward = project.pipeline(method="grpo", train__reward="own.py:right")
    assert (by_gate.train.reward, by_gate.train.max_new_tokens) == ("accuracy", None)
    assert (by_reward.gate.metric, by_reward.gate.max_new_tokens) == ("own.py:right", 256)


def test_a_slip_in_grpos_settings_does_not_block_serving(project):
    project.set(method="grpo", train="{reward: accuracy, epocs: 2}")
    assert Config(project.config).for_use("topics").method == "grpo"


def test_scores_are_kept_for_a_kto_pipeline_that_starts_from_the_served_one(project):
    assert not project.pipeline().keeps_scores
    project.write(
        "pipelines.yaml", project.config.read_text() + "  slip: 1\n  thumbs: {method: kto, start_from: topics}\n"
    )
    assert project.pipeline().keeps_scores


def test_a_rank_for_a_pipeline_that_trains_all_weights_is_remarked_on(project, caplog):
    project.set(train="{lora: false}")
    assert not project.pipeline(train__lora__rank=4).is_full_model
    assert "train.lora.rank makes this run train an adapter" in caplog.text


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        ([], [("stop_rate", 0.1)]),
        ([{"metric": "json_valid", "min": 0.9}], [("json_valid", None), ("stop_rate", 0.1)]),
        ([{"metric": "stop_rate", "min": 0.5, "data": "data"}], [("stop_rate", None), ("stop_rate", 0.1)]),
        ([{"metric": "stop_rate", "max_regression": 0.3}], [("stop_rate", 0.3)]),
    ],
)
def test_only_a_check_of_the_same_thing_replaces_grpos_guard(project, checks, expected):
    gate = project.pipeline(method="grpo", train__reward="accuracy", gate__checks=checks).gate
    assert [(check.metric, check.max_regression) for check in gate.checks] == expected
