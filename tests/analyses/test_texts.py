"""Probing texts, and using a probe again: against transformers and scikit-learn by hand."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from scipy.special import softmax
from sklearn.decomposition import PCA
from sklearn.metrics import f1_score, r2_score, roc_auc_score
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

import probekit as pk
from probekit.cli.main import main
from probekit.evidence.class_scores import auroc
from probekit.evidence.dataset import Request
from probekit.evidence.setup import set_up

pytestmark = pytest.mark.filterwarnings("ignore::probekit.errors.ProbekitWarning")
SITE, QUICK = "blocks.1.hook_resid_post", {"untrained_draws": 2, "progress": False}
VOCABULARY = ["the", "a", "cat", "cats", "catalogue", "dog", "sees", "chases", ",", "café"]
RNG = np.random.default_rng(0)
WORDS = [RNG.choice(VOCABULARY, RNG.integers(3, 7)).tolist() for _ in range(80)]
TEXTS = [" ".join(words) for words in WORDS]
ENDS_IN_S = [words[-1].endswith("s") for words in WORDS]


def make_model(kind, seed=0):
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=275, special_tokens=["<s>", "</s>"], initial_alphabet=letters
    )
    pieces.train_from_iterator(TEXTS, trainer)
    template = "<s> $A </s>" if kind == "encoder" else "<s> $A"
    pieces.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    torch.manual_seed(seed)
    sizes = {"vocab_size": 275, "hidden_size": 16, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": 64}
    if kind == "encoder":
        network = transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=8))
    else:
        network = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=1)
        )
    model = pk.wrap(network.eval())
    model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces)
    return model


@pytest.fixture(scope="module")
def models_by_kind():
    return {kind: make_model(kind) for kind in ("causal", "encoder")}


@pytest.fixture(scope="module")
def model(models_by_kind):
    return models_by_kind["causal"]


def by_hand(model, text, **options):
    encoded = model.tokenizer(text, return_tensors="pt", **options)
    with torch.no_grad():
        found = model.network(input_ids=encoded["input_ids"], output_hidden_states=True)
    return encoded, found.hidden_states[2][0].numpy()


def read(model, **request):
    """The activations at each row, in the user's order."""
    setup = set_up(model, Request(is_scored=False, **request), sites=SITE)
    found = setup.source.features.kept(len(setup.dataset.rows)).matrices
    return {name: x[np.lexsort(setup.dataset.places[::-1])] for name, x in found.items()}


POOLS = {"first": lambda x: x[0], "last": lambda x: x[-1], "mean": lambda x: x.mean(axis=0)}


@pytest.mark.parametrize("kind", ["causal", "encoder"])
def test_each_word_gets_transformers_own_activations(models_by_kind, kind):
    model, spans = models_by_kind[kind], []
    for words in WORDS:
        encoded, x = by_hand(model, " ".join(words))
        word = np.where(np.array(encoded.tokens()) == "Ġ", None, encoded.word_ids())  # a bare space
        spans += [x[word == number] for number in range(len(words))]
    assert max(map(len, spans)) > 3
    tags = [[len(word) > 3 for word in words] for words in WORDS]
    found = read(model, texts=WORDS, labels=tags, pool=list(POOLS))
    for pool, function in POOLS.items():
        np.testing.assert_allclose(found[f"{SITE}:{pool}"], list(map(function, spans)), atol=1e-5)


@pytest.mark.parametrize(("kind", "pool"), [("causal", "last"), ("encoder", "mean")])
def test_a_text_is_pooled_as_suits_the_model(models_by_kind, kind, pool):
    model = models_by_kind[kind]
    found = read(model, texts=pd.Series(TEXTS), labels=ENDS_IN_S)[SITE]
    expected = [POOLS[pool](by_hand(model, text)[1]) for text in TEXTS]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_conversation_goes_through_the_chat_template_alone():
    model = make_model("causal")
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    with pytest.raises(pk.ProbekitError, match="no chat template"):
        read(model, texts=chats, labels=ENDS_IN_S)
    model.tokenizer.chat_template = "<s>{% for m in messages %}{{m.role}}:{{m.content}}{% endfor %}"
    expected = by_hand(model, f"<s>user:{TEXTS[0]}", add_special_tokens=False)[1].mean(axis=0)
    found = read(model, texts=chats, labels=ENDS_IN_S, pool="mean")[SITE]
    np.testing.assert_allclose(found[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": [*TEXTS[1:], "cat " * 99]}, "Text 79 has .* past the context of 64"),
        ({"texts": [*TEXTS[1:], np.nan]}, "Text 79 is nan"),
        ({"texts": TEXTS[0]}, "must be a list of strings"),
        ({"labels": ENDS_IN_S[1:]}, "79 entries"),
        ({"texts": WORDS, "labels": [[0, 1]] * 80}, "Sequence 0 has 6 .* 2 labels"),
        ({"texts": [["a", ""]] * 80, "labels": [[0, 1]] * 80}, "no token of its own"),
        ({"pool": "max"}, "Unknown pool"),
        ({"data": [[1, 2]]}, "not both"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(pk.ProbekitError, match=message):
        pk.probe(model, **{"texts": TEXTS, "labels": ENDS_IN_S} | options)


@pytest.fixture(scope="module")
def result(model):
    return pk.probe(model, texts=TEXTS, labels=ENDS_IN_S, **QUICK)


def test_the_scores_are_those_of_the_table_of_predictions(result):
    table, line = result.predictions, result.table.loc[result.site]
    assert table["text"].tolist() == [TEXTS[number] for number in table["sequence"]]
    assert table["label"].tolist() == [ENDS_IN_S[number] for number in table["sequence"]]
    chance = np.where(table["predicted"], table["probability"], 1 - table["probability"])
    assert line["accuracy"] == pytest.approx(table["correct"].mean())
    assert line["auroc"] == pytest.approx(roc_auc_score(table["label"], chance), abs=0.005)
    f1 = f1_score(table["label"], table["predicted"], average="macro")
    assert line["macro_f1"] == pytest.approx(f1)
    assert next(iter(result.plots())) == "layers" and not result.warnings


def test_a_saved_probe_predicts_as_its_readout_does_by_hand(model, result, tmp_path):
    again = pk.load_result(result.save(tmp_path / "out"))
    found = again.predict(model, texts=["a dog sees cats", "the café"], site=SITE)
    x = [by_hand(model, text)[1][-1] for text in found["text"]]
    expected = result.readout(SITE).predict_proba(np.array(x))[:, 1]
    np.testing.assert_allclose(found["probability.True"], expected, atol=1e-4)


def test_another_model_is_refused_unless_it_is_meant(result):
    other = make_model("causal", seed=1)
    with pytest.raises(pk.ProbekitError, match=r"another model.*any_model=True"):
        result.predict(other, texts=TEXTS[:2])
    assert len(result.predict(other, texts=TEXTS[:2], any_model=True)) == 2


def test_a_probe_holds_on_like_data_and_reverses_with_its_labels(model, result):
    texts = [" ".join(RNG.choice(VOCABULARY, 4)) for _ in range(300)] + TEXTS[:20]
    labels = np.array([text.endswith("s") for text in texts])
    alike, opposite = (
        result.transfer(model, texts=texts, labels=y, **QUICK) for y in (labels, ~labels)
    )
    chances = result.predict(model, texts=texts)["probability.True"]
    assert alike.score == pytest.approx(roc_auc_score(labels, chances), abs=0.01)
    assert opposite.score == pytest.approx(1 - alike.score)
    assert (alike.verdict, opposite.verdict) == ("holds", "reverses")
    assert alike.overlap == pytest.approx(np.isin(alike.predictions["text"], TEXTS).mean())
    assert {"untrained", "history", "current token", "position"} <= set(alike.table.index)
    assert opposite.table.at["current token", "auroc"] < 0.1  # it too was fitted on the source
    with pytest.raises(pk.ProbekitError, match="never saw the class 'no'"):
        result.transfer(model, texts=texts, labels=np.where(labels, "yes", "no"), **QUICK)


def test_a_probe_of_stored_activations_transfers_without_controls(model, result):
    site = result.site
    ids = [model.load_tokenizer()(text)["input_ids"] for text in TEXTS]
    stored = np.array([model.activations([own], site)[site][0, -1] for own in ids])
    labels = result.predictions["label"]
    probe = pk.probe_activations({site: stored}, labels=labels, progress=False)
    moved = probe.transfer(model, texts=TEXTS, labels=labels, any_model=True, **QUICK)
    assert list(moved.table.index) == ["probe"] and moved.overlap is None


def test_auroc_keeps_the_order_of_probabilities_that_round_to_one():
    logits, classes = np.array([50.0, 60, 70, 80]), np.array([0, 1, 0, 1])
    chances = softmax(np.column_stack([np.zeros(4), logits]), axis=1)
    assert auroc(classes, chances, np.ones(4)) == roc_auc_score(classes, logits)


def test_a_probe_of_early_positions_is_scored_on_late_ones():
    process = pk.mess3()
    model = pk.recurrent(process, "gru", d_model=8)
    late = pk.probe(model, process, length=5, **QUICK).transfer(
        model, process, length=7, first_position=5, **QUICK
    )
    words = process.prefixes(7)
    found = pk.probe(model, process, length=5, **QUICK).predict(model, data=words.tokens)
    readout = found[found["position"] >= 5].filter(like="predicted").to_numpy()
    truth, weight = (
        process.beliefs(words.tokens)[:, 5:].reshape(-1, 3),
        words.probabilities.repeat(2),
    )
    expected = r2_score(truth, readout, sample_weight=weight, multioutput="variance_weighted")
    assert late.score == pytest.approx(expected, abs=1e-5) and late.overlap == 0
    assert late.table.at["next token", "r2"] > 0.9999


def test_one_label_a_sequence_works_on_ids_and_on_stored_activations():
    model, tokens = pk.recurrent(pk.mess3(), "gru", d_model=8), RNG.integers(3, size=(90, 9))
    options = {"labels": np.sqrt(tokens.sum(axis=1)), "pool": ["mean", "first"]}
    live = pk.probe(model, data=tokens, **options, **QUICK)
    stored = pk.probe_activations(model.activations(tokens), tokens, **options)
    pd.testing.assert_series_equal(live.table["r2"], stored.table["r2"], atol=1e-4)
    mean, first = live.table["r2"]
    assert mean > 0.9 and first < 0.3


@pytest.mark.parametrize(("kind", "pool"), [("causal", "mean"), ("encoder", "first")])
def test_localise_pools_every_read(models_by_kind, kind, pool):
    """Its own passes, which split and ablate the readout, must agree with the probe's."""
    texts, options = [(words * 2)[:4] for words in WORDS[:40]], {"site": SITE, **QUICK}
    sizes = [[len(word) / 3 for word in words] for words in texts]
    result = pk.localise(models_by_kind[kind], texts=texts, labels=sizes, pool=pool, **options)
    assert result.r2 > 0.2 and result.table["r2"].iloc[0] == pytest.approx(result.r2, abs=1e-4)
    if kind == "causal":
        assert result.table["share"].sum() == pytest.approx(1, abs=1e-4)
    with pytest.raises(pk.ProbekitError, match="one pool"):
        pk.localise(models_by_kind[kind], texts=TEXTS, labels=ENDS_IN_S, pool=["mean", "last"])


@pytest.mark.parametrize(("kind", "pool"), [("causal", None), ("encoder", "mean")])
def test_the_spectrum_of_texts_is_that_of_their_activations(models_by_kind, kind, pool):
    model = models_by_kind[kind]
    result = pk.spectrum(model, texts=TEXTS, pool=pool, sites=SITE, **QUICK)
    x = np.vstack([POOLS.get(pool, np.array)(by_hand(model, text)[1]) for text in TEXTS])
    expected = PCA().fit(x).explained_variance_ratio_.cumsum()
    np.testing.assert_allclose(result.explained[SITE][:10], expected[:10], atol=1e-4)


def test_a_command_reads_texts_labels_and_groups(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.network.save_pretrained("model")
    model.tokenizer.save_pretrained("model")
    who = [f"speaker {number // 2}" for number in range(80)]
    table = pd.DataFrame({"said": TEXTS, "plural": ENDS_IN_S, "who": who})
    table.to_csv("texts.csv", index=False)
    table.to_json("texts.jsonl", orient="records", lines=True)

    def command(analysis, file, options=""):
        with pytest.raises(SystemExit):
            main(f"{analysis} model --texts {file} --column said --quiet {options}".split())
        return "".join(capsys.readouterr())

    options = f"--groups-column who --pool mean --site {SITE} --untrained-draws 2 --out out"
    assert "BOS" not in command("probe", "texts.csv", f"--label-column plural {options}")
    expected = pk.probe(
        model, texts=TEXTS, labels=ENDS_IN_S, groups=who, pool="mean", sites=SITE, **QUICK
    )
    found = pk.load_result("out")
    assert found.settings["groups"] == 40
    np.testing.assert_allclose(found.table["log_loss"], expected.table["log_loss"], atol=1e-6)
    assert "d95" in command("spectrum", "texts.jsonl", "--untrained-draws 2")
    assert "--label-column" in command("probe", "texts.csv")
    assert "does not go with" in command("probe", "texts.csv", "--label-column y --process mess3")
