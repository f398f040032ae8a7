"""Whole models on a pretended GPU, which like a real one refuses to mix its tensors with the host's."""

import numpy as np
import pytest
import torch
from model_helpers import FAMILIES, Topics
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from streamgmm import StreamingGMM
from streamgmm.mixture import rows
from streamgmm.online.model import Model

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")


def on_card(tensor):
    return getattr(tensor, "on_card", False)


def marked(tensor):
    tensor.on_card = True
    return tensor


def is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cpu", "cuda")))


class PretendedGPU(TorchFunctionMode):
    """All tensors are really on the host. Those that would be on the card bear a mark."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        if name == "__get__" and on_card(args[0]):
            answers = {"device": CARD, "is_cpu": False, "is_cuda": True}
            if function.__self__.__name__ in answers:
                return answers[function.__self__.__name__]
        if name in ("to", "cpu", "cuda"):
            return self.move(name, args[0], [*args[1:], *kwargs.values()])
        if name == "numpy" and kwargs.get("force"):
            return self.move("cpu", args[0], []).numpy(force=True)
        wanted = any(map(on_card, tensors))
        if wanted and name in ("numpy", "__array__"):
            raise TypeError("NumPy cannot read a tensor on the card")
        if wanted and any(tensor.ndim and not on_card(tensor) for tensor in tensors):
            indexes_the_card = name in ("__getitem__", "__setitem__", "index_put_") and on_card(args[0])
            fills_the_host = name == "__setitem__" and not any(map(on_card, tree_leaves(args[1])))
            if not (indexes_the_card or fills_the_host or name == "copy_"):
                raise RuntimeError(f"{name} mixes tensors of the card and of the host")
        if kwargs.get("device") is not None:
            wanted, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", HOST
        result = function(*args, **kwargs)
        return tree_map_only(torch.Tensor, marked, result) if wanted and name != "copy_" else result

    @staticmethod
    def move(name, tensor, targets):
        to_card, dtype = {"to": on_card(tensor), "cpu": False, "cuda": True}[name], tensor.dtype
        for target in targets:
            if isinstance(target, torch.Tensor):
                to_card, dtype = on_card(target), target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            elif is_device(target):
                to_card = torch.device(target).type == "cuda"
        moved = tensor.to(dtype, copy=to_card != on_card(tensor))
        return marked(moved) if to_card else moved


@pytest.fixture(autouse=True)
def _pretended_gpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the other tests run on the real one")
    monkeypatch.setenv("STREAMGMM_KERNELS", "0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 32, 1 << 32))
    with PretendedGPU():
        yield
    rows._multipliers.cache_clear()


def test_the_pretence_refuses_what_a_gpu_does():
    there, here = torch.ones(3, device="cuda"), torch.ones(3)
    assert (2 * there)[torch.arange(2)].is_cuda
    assert (there.cpu() + here).is_cpu
    for mistake in (lambda: there + here, lambda: here[there > 0], there.numpy, lambda: np.asarray(there)):
        with pytest.raises((RuntimeError, TypeError), match="the card"):
            mistake()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_fits_answers_and_learns(family):
    topics = Topics(4, 40)
    (x, topic), unseen = topics.draw(400), topics.rows(100)
    gmm = StreamingGMM(4, covariance_type=family, device="cuda").fit(x)
    assert gmm.model_.mixture.gaussians.means.is_cuda
    assert len(set(zip(gmm.predict(x), topic, strict=True))) == 4
    assert gmm.predict(torch.from_numpy(unseen).cuda()).is_cuda
    np.testing.assert_allclose(gmm.evaluate(unseen).log_density, gmm.score_samples(unseen), rtol=1e-4)
    np.testing.assert_allclose(gmm.partial_fit(unseen).predict_proba(unseen).sum(1), 1, rtol=1e-5)


def test_a_stream_starts_finds_a_topic_and_is_restored(tmp_path):
    topics = Topics(31, 80)
    gmm = StreamingGMM(device="cuda").fit(topics.rows(3200, among=30))
    before = gmm.n_components_
    stream = np.concatenate([topics.rows(600, among=30), topics.rows(600, among=[0, 30]), topics.strays(300)])
    stream[5, 0] = np.nan
    for batch in np.split(np.concatenate([stream, topics.rows(3500)]), 5):
        gmm.process(batch)
    assert gmm.n_components_ > before
    gmm.model_.save(tmp_path / "model")
    unseen = topics.rows(100)
    for device in ("cuda", "cpu"):
        restored = Model.load(tmp_path / "model", device)
        np.testing.assert_array_equal(restored.score(unseen).cluster_id, gmm.evaluate(unseen).cluster_id)
