"""Quantized engines are judged by their own checkpoint, and that checkpoint by the original."""

from functools import partial

import pytest

from tests.drills import faults
from tests.gate.support import Gate, Native, Verdicts, causes, describe_engine, eager
from tests.support.engines import build_bundle, convert

pytestmark = pytest.mark.integration
DOWN = "transformer.layers.1.mlp.proj"


@pytest.fixture(scope="module")
def int4(tmp_path_factory, tiny_model, tiny_adapters):
    """A real engine's folder at TP 2, and its gate."""
    from tests.drills.sessions import kept_loaded

    root, adapters = tmp_path_factory.mktemp("int4"), {"tone": tiny_adapters["tone"]}
    build_bundle(root / "b", tiny_model, adapters, compiled=False, quantization="int4_weight_only")
    bundle = describe_engine(root / "b", tiny_model, quantization="W4A16")
    with kept_loaded(bundle, root / "session.log"):
        yield Gate(bundle, tiny_model, root / "gate", adapters=adapters)


def test_a_healthy_engine_is_held_as_tightly_as_an_unquantized_one(int4):
    verdicts = Verdicts()
    report = int4(eager(), verdicts=verdicts)
    assert report.passed, report.reason()
    base = report.runtimes["python"].groups[0].measurement
    assert base.noise_floor < 0.02
    assert base.log_prob_error < 1.5
    assert "W4A16" not in report.rule
    loss = report.quantization.loss
    assert 0.01 < loss.kl_divergence < 2
    assert 0.2 < loss.top1_agreement < 1
    assert report.summary()["quantization"]["loss"]["kl_divergence"] == loss.kl_divergence

    runtime, limit = eager(), {"max_kl_divergence": loss.kl_divergence / 2}
    limited = int4(runtime, verdicts=verdicts, settings=limit)
    assert (limited.verdict, causes(limited)) == ("wrong", ["quality_loss"])
    assert runtime.asked == []  # a new limit runs no engine again


def test_each_of_the_two_models_is_loaded_once(int4, caplog):
    nudged = eager("cpp", lambda _, a: {"log_probs": tuple(x - 1e-4 for x in a.log_probs)})
    with caplog.at_level("INFO", "enginesmith.gate.reference.model"):
        assert int4(eager(), nudged).passed
    assert len({each for each in caplog.records if "Loading the reference" in each.message}) == 2


def test_a_small_fault_is_named_at_4_bits(int4):
    report = int4(faults.Faulty(eager(), partial(faults.adapter_scaled, 0, layer=1)))
    assert causes(report)[0] == "adapter_layer_lost"


def test_a_fault_is_located_in_the_engine_and_in_the_checkpoint(int4, tmp_path):
    healthy = int4.job.bundle
    damaged = faults.copy_bundle(healthy, tmp_path / "damaged")
    with faults.edited_weights(damaged.engine_dir, rank=1) as tensors:
        tensors[f"{DOWN}.per_channel_scale"] *= 0.5
    for checkpoint, cause in ((lambda: healthy.engine_dir, "wrong_block"), (None, None)):
        report = int4(eager(), bundle=damaged, checkpoint=checkpoint, adapters={})
        (found,) = report.runtimes["python"].findings
        assert (found.cause, found.layer, found.block) == (cause or "checkpoint_differs", 1, "mlp")


def modelopt_checkpoint(folder, model_dir, algorithm):
    """Write a checkpoint as ModelOpt exports it. Return what makes a model compute likewise."""
    import torch

    from enginesmith.model.config import read_model
    from enginesmith.toolchains.interface import EngineRequest

    convert(folder, model_dir, EngineRequest(model=read_model(model_dir), dtype="float16"))
    seeded, rounded = torch.Generator().manual_seed(0), {}
    with faults.edited_weights(folder) as tensors:
        for name in [name for name in tensors if ".layers." in name and tensors[name].ndim == 2]:
            module, weight = name.removesuffix(".weight"), tensors[name].float()
            if algorithm == "FP8":
                scale = weight.abs().max()[None] / 448
                tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
                rounded[module] = tensors[name].float() * scale
            else:
                before = (0.8 + 0.4 * torch.rand(weight.shape[1], generator=seeded)).half()
                groups = (weight / before).unflatten(1, (-1, 32))
                scale = groups.abs().amax(2) / 7
                integers = (groups / scale[..., None]).round()
                rounded[module] = (integers * scale[..., None]).flatten(1) * before
                integers = integers.flatten(1).to(torch.int8)
                tensors[name] = (integers[0::2] & 15) | (integers[1::2] << 4)
                tensors[f"{module}.prequant_scaling_factor"] = before
            tensors[f"{module}.weights_scaling_factor"] = scale
    with faults.edited_config(folder) as config:
        config["quantization"]["quant_algo"] = algorithm

    def to_fp8(_module, inputs):
        scale = inputs[0].abs().max() / 448
        return (inputs[0] / scale).to(torch.float8_e4m3fn).to(scale.dtype) * scale

    def prepare(model, fault=1.0):
        for number, layer in enumerate(model.model.layers):
            attention, mlp = layer.self_attn, layer.mlp
            for name, linears in {
                "attention.qkv": (attention.q_proj, attention.k_proj, attention.v_proj),
                "attention.dense": (attention.o_proj,),
                "mlp.fc": (mlp.gate_proj,),
                "mlp.gate": (mlp.up_proj,),
                "mlp.proj": (mlp.down_proj,),
            }.items():
                stacked = rounded[f"transformer.layers.{number}.{name}"]
                sizes = [linear.out_features for linear in linears]
                for linear, rows in zip(linears, stacked.split(sizes), strict=True):
                    linear.weight.copy_(rows)
                    if algorithm == "FP8":
                        linear.register_forward_pre_hook(to_fp8)
        model.model.layers[0].mlp.down_proj.weight *= fault

    return prepare


@pytest.mark.parametrize(("algorithm", "fault"), [("W4A16_AWQ", 0.9), ("FP8", 0)])
def test_calibrated_formats_are_unpacked(tiny_model, tmp_path, algorithm, fault):
    prepare = modelopt_checkpoint(tmp_path / "checkpoint", tiny_model, algorithm)
    bundle = describe_engine(tmp_path / "bundle", tiny_model, quantization=algorithm)
    gate = Gate(bundle, tiny_model, tmp_path, checkpoint=lambda: tmp_path / "checkpoint")
    healthy = gate(Native(tiny_model, "float16", prepare))
    assert healthy.passed, healthy.reason()
    assert healthy.quantization.loss.kl_divergence > 0
    assert gate(Native(tiny_model, "float16", partial(prepare, fault=fault))).verdict == "wrong"


def test_what_cannot_be_unpacked_with_confidence_proves_little(tiny_model, tmp_path):
    prepare = modelopt_checkpoint(tmp_path / "checkpoint", tiny_model, "W4A16_AWQ")
    with faults.edited_weights(tmp_path / "checkpoint") as tensors:  # some future layout
        tensors.update({n: t.flip(1) for n, t in tensors.items() if not t.is_floating_point()})
    bundle = describe_engine(tmp_path / "bundle", tiny_model, quantization="W4A16_AWQ")
    gate = Gate(bundle, tiny_model, tmp_path, checkpoint=lambda: tmp_path / "checkpoint")
    runtime, verdicts = Native(tiny_model, "float16", prepare), Verdicts()
    report = gate(runtime, verdicts=verdicts)
    assert report.passed, report.reason()
    assert "no known layout" in report.quantization.obstacle
    assert any("proves little" in note for note in report.notes)

    limited = gate(runtime, verdicts=verdicts, settings={"max_kl_divergence": 10})
    assert (limited.passed, causes(limited, "native")) == (False, ["quality_not_measured"])
