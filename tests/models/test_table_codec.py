import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import straightflow as sf
from straightflow.config.columns import ColumnSpec
from straightflow.config.specs import DataSpec
from straightflow.models.codecs import TableCodec

ROW_COUNT = 2000


def make_columns(row_count=ROW_COUNT, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "outlier": np.r_[999999, rng.normal(50, 10, row_count - 1)],
        "income": rng.lognormal(10, 2, row_count).round(2),
        "mostly_zero": rng.exponential(size=row_count) * (rng.random(row_count) < 0.2),
        "count": rng.poisson(3, row_count).astype(float),
        "price": 0.25 * rng.integers(4, 4000, row_count),
        "timestamp": 1_700_000_000.0 + rng.integers(0, 600, row_count),
        "constant": np.full(row_count, 1_700_000_001.0),
    }


def fit_codec(values):
    columns = tuple(ColumnSpec(name=str(index)) for index in range(values.shape[1]))
    codec = TableCodec(DataSpec(kind="table", shape=values.shape[1:], columns=columns))
    codec.fit(values)
    return codec


def check_validity(samples, columns):
    for name, values in columns.items():
        assert values.min() <= samples[name].min() <= samples[name].max() <= values.max(), name
    assert samples["outlier"].max() < 100
    assert (samples["income"].round(2) == samples["income"]).all()
    assert (samples["count"] % 1 == 0).all()
    assert (samples["price"] % 0.25 == 0).all()
    assert (samples["timestamp"] % 1 == 0).all()
    assert len(np.unique(samples["timestamp"])) > 300
    assert (samples["mostly_zero"] == 0).mean() == pytest.approx(0.8, abs=0.05)


def test_standard_normal_noise_decodes_to_each_columns_distribution():
    columns = make_columns()
    codec = fit_codec(np.stack(list(columns.values()), 1))
    decoded = codec.decode(torch.randn(20000, len(columns))).numpy()
    samples = dict(zip(columns, decoded.T, strict=True))
    check_validity(samples, columns)
    for name, values in columns.items():
        assert stats.ks_2samp(samples[name], values).statistic < 0.015, name


def test_calibration_restores_the_distributions_that_a_model_distorts():
    columns = make_columns()
    codec = fit_codec(np.stack(list(columns.values()), 1))

    def generate_samples():
        return 0.3 + 0.5 * torch.randn(20000, len(columns))

    codec.calibrate(generate_samples)
    for samples, values in zip(codec.decode(generate_samples()).T, columns.values(), strict=True):
        assert stats.ks_2samp(samples, values).statistic < 0.02
    rows = codec.decode(generate_samples()).numpy()
    np.testing.assert_allclose(codec.decode(codec.encode(codec.preprocess(rows))), rows, 1e-3, 1e-3)


@given(st.integers(0, 1000), st.integers(20, 600), st.sampled_from([0, 1, 3, 15]))
def test_decoding_inverts_encoding_within_the_range(seed, row_count, decimals):
    values = np.random.default_rng(seed).normal(3, 4, (row_count, 1)).round(decimals)
    codec = fit_codec(values)
    decoded = codec.decode(codec.encode(codec.preprocess(values))).numpy()
    is_inner = (values > np.sort(values, 0)[4]) & (values < np.sort(values, 0)[-5])
    np.testing.assert_allclose(decoded[is_inner], values[is_inner], atol=1e-3)


def test_no_stored_tensor_holds_a_value_that_only_one_row_has():
    values = np.stack([make_columns()[name] for name in ("outlier", "mostly_zero")], 1)
    stored = torch.cat([tensor.flatten() for tensor in fit_codec(values).state_dict().values()])
    assert not np.isin(values[values != 0], stored.numpy()).any()
    assert stored.max() < 100


def test_rows_are_valid_through_training_saving_and_onnx(tmp_path):
    columns = make_columns()
    species = np.where(columns["count"] > 3, "gull", "tern")
    lines = [",".join([*columns, "species", "is_zero"])]
    for *numbers, name in zip(*columns.values(), species, strict=True):
        lines.append(",".join([*map(repr, map(float, numbers)), name, str(numbers[2] == 0)]))
    (tmp_path / "table.csv").write_text("\n".join(lines))
    sf.train(tmp_path / "table.csv", out=tmp_path / "run", steps=200, pair_memory_batches=8)

    model = sf.load(tmp_path / "run")
    noise = torch.randn(3000, 9)
    samples = model.sample(noise=noise).numpy()
    check_validity(dict(zip(columns, samples.T, strict=False)), columns)
    assert (samples[:, 3] > 7).mean() == pytest.approx((columns["count"] > 7).mean(), abs=0.006)
    assert set(np.unique(samples[:, -2:])) == {0, 1}
    assert ((samples[:, 2] == 0) == samples[:, -1]).mean() > 0.8  # Independence gives 0.68.

    sf.export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (exported,) = session.run(None, {"noise": noise.numpy()})
    check_validity(dict(zip(columns, exported.T, strict=False)), columns)
    assert np.isclose(exported, samples, rtol=1e-3).mean() > 0.995


def test_array_samples_are_float64_only_where_float32_loses_resolution():
    values = np.random.default_rng(0).normal(size=(200, 2))
    assert sf.train(values, steps=1).sample(2).dtype == torch.float32
    samples = sf.train(values + 1e9, steps=1).sample(200)
    assert len(samples.unique()) == 400


@pytest.mark.parametrize("offset", [0, 1, 1000])
def test_rounding_noise_in_a_condition_is_not_amplified(offset):
    rng = np.random.default_rng(0)
    cond = rng.normal(size=(300, 2)).astype(np.float32)
    cond[:, 1] = offset + 1e-7 * max(offset, 1) * cond[:, 1]
    model = sf.train(cond[:, :1], cond=cond, steps=20)
    noise = torch.randn(300, 1)
    drifted = cond + np.float32([0, 0.001])
    difference = model.sample(noise=noise, cond=drifted) - model.sample(noise=noise, cond=cond)
    assert difference.abs().max() < 0.01
