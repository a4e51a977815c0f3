"""`parity verify` on tiny checkpoints, as llama.cpp's own converter writes them."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from tests.cli import run_parity
from tests.verify.faults import FAULTS, quantize, rewrite


def verdicts(found):
    return {stage.stage: stage.verdict for stage in found.stages}


@pytest.fixture
def copied(conversions, tmp_path):
    return shutil.copytree(conversions.checkpoint("llama"), tmp_path / "checkpoint")


def change_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("name", ["llama-bfloat16", "llama3-long", "mixtral", "gemma2", "gpt2", "mamba"])
def test_a_sound_conversion_passes(conversions, name):
    found = conversions.verify(name)
    assert (found.findings, found.unproved, found.exit_status) == ((), (), 0)
    assert {each.layer for each in found.layers} == {0, 1, None}
    assert found.result.total.kl_divergence < 1e-4


def test_quantization_is_measured_and_is_no_fault(conversions, tmp_path):
    found = conversions.verify("llama", rewrite(conversions.model("llama"), tmp_path / "q.gguf", quantize()))
    assert found.exit_status == 0
    assert all(0.05 < each.error < 0.15 for each in found.tensors if each.type.upper() == "Q4_0")
    assert found.result.quantization.kl_divergence > 100 * found.result.rest.kl_divergence


@pytest.mark.parametrize(
    "name",
    [
        *("eos", "pre-tokenizer", "template's tools"),
        *(
            "one row of zeros",
            "K not permuted",
            "matrix lost",
            "experts swapped",
            "rope's last factor",
            "all through Q4_0",
        ),
        *("rope's base, quantized", "window one too long"),
    ],
)
def test_a_fault_is_named(conversions, tmp_path, name):
    fault = FAULTS[name]
    model = rewrite(conversions.model(fault.architecture), tmp_path / "faulty.gguf", fault.change)
    found = conversions.verify(fault.architecture, model)
    assert found.exit_status == 1
    assert fault.is_named_by(found.findings[0])
    assert {finding.stage for finding in found.findings} == {fault.stage}


def test_a_window_that_llama_cpp_lacks_shows_only_past_its_edge(conversions):
    (finding,) = conversions.verify("mistral-window").findings
    assert (finding.stage, finding.layer) == ("graph", 0)
    assert conversions.verify("mistral-window", positions=40).exit_status == 0


def test_an_ordinary_token_that_llama_cpp_takes_for_an_end_is_no_fault(conversions, copied, tmp_path):
    """Qwen's vocabulary has such a </s>, which no merge makes."""
    written = json.loads((copied / "tokenizer.json").read_text())
    vocabulary, merges = written["model"]["vocab"], written["model"]["merges"]
    vocabulary["</s>"] = last = vocabulary.pop("".join(merges.pop()))
    (copied / "tokenizer.json").write_text(json.dumps(written))

    def change(contents):
        contents.keys["tokenizer.ggml.tokens"][last] = "</s>"
        contents.keys["tokenizer.ggml.merges"].pop()

    model = rewrite(conversions.model("llama"), tmp_path / "end.gguf", change)
    found = conversions.verify("llama", model, copied, texts=["a</s>b"])
    assert found.exit_status == 0
    assert [each.text for each in found.approximate if each.stage == "tokenizer"] == ["</s>"]


def test_another_model_is_no_fault_of_the_conversion(conversions):
    found = conversions.verify("llama", checkpoint=conversions.checkpoint("gpt2"))
    assert (found.is_another_model, found.exit_status) == (True, 2)
    assert verdicts(found)["tokenizer"] == "right"


def test_without_a_tokenizer_the_other_stages_run(conversions, copied):
    (copied / "tokenizer.json").unlink()
    found = conversions.verify("llama", checkpoint=copied)
    assert found.exit_status == 2
    assert [verdicts(found)[stage] for stage in ("tokenizer", "weights", "graph")] == ["unchecked", "right", "right"]


def test_a_checkpoints_code_is_not_run(conversions, copied):
    (copied / "own.py").write_text(f"open({str(copied / 'ran')!r}, 'w').close()\n")
    change_config(copied, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    found = conversions.verify("llama", checkpoint=copied)
    assert not (copied / "ran").exists()
    assert found.exit_status == 2
    assert [verdicts(found)[stage] for stage in ("weights", "graph")] == ["right", "unchecked"]


def test_the_command_writes_each_report(conversions, tmp_path):
    fault = FAULTS["rope's base"]
    model = rewrite(conversions.model("llama"), tmp_path / "faulty.gguf", fault.change)
    files = {kind: tmp_path / f"report.{kind}" for kind in ("junit", "markdown", "html")}
    options = [word for kind, path in files.items() for word in (f"--{kind}", path)]
    run = run_parity("verify", model, conversions.checkpoint("llama"), "--llama", conversions.llama, *options)
    assert (run.status, run.json["ok"]) == (1, False)
    assert [(each["stage"], each["key"], each["layer"]) for each in run.json["findings"]] == [("graph", fault.key, 0)]
    failed = [test.get("name") for test in ElementTree.parse(files["junit"]).findall(".//testcase[failure]")]
    assert failed == ["graph"]
    assert all(fault.key in text for text in (run.out, files["markdown"].read_text(), files["html"].read_text()))
    assert files["html"].read_text().count("<circle") == len(run.json["layers"]) + len(run.json["tensors"])
