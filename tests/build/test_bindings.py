"""The fast path's bindings against the real pybind11, on the same source."""

import sys
import warnings

import numpy as np
import pytest
import torch

SOURCE = r"""
using torch::Tensor;
template <class T> T same(T value) { return value; }
void fail(int kind) {
  TORCH_CHECK(kind != 0, "checked ", kind);
  TORCH_CHECK_INDEX(kind != 1, "index");
  TORCH_CHECK_VALUE(kind != 2, "value");
  if (kind == 3) throw std::invalid_argument("invalid");
  if (kind == 4) throw std::out_of_range("range");
  if (kind == 5) throw 5;
}
void warn() { TORCH_WARN("careful"); }
std::tuple<Tensor, double> scaled(const Tensor& x, double by, std::optional<Tensor> bias) {
  return {bias ? x * by + *bias : x * by, by};
}
std::vector<Tensor> made(Tensor& x) {
  namespace F = torch::nn::functional;
  return {torch::zeros({2}, x.options().requires_grad(true)), torch::tensor({1, 2}), torch::softmax(x, 0), exp(x),
          F::gelu(x), x.index({torch::indexing::Slice(0, 1)}), torch::arange(3, torch::kFloat64), Tensor()};
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  EXTRA
  m.def("tensor", same<Tensor>).def("int", same<int>).def("size", same<size_t>).def("float", same<float>);
  m.def("bool", same<bool>).def("text", same<std::string>).def("scalar", same<at::Scalar>);
  m.def("dtype", same<at::ScalarType>).def("device", same<at::Device>).def("optional", same<std::optional<Tensor>>);
  m.def("ints", same<std::vector<int64_t>>).def("tensors", same<std::vector<Tensor>>);
  m.def("pair", same<std::pair<int, float>>).def("shape", [](at::IntArrayRef shape) { return shape.vec(); });
  m.def("overloaded", same<float>).def("overloaded", same<int>);
  m.def("fail", &fail).def("fail_wrapped", torch::wrap_pybind_function(fail));
  m.def("warn", torch::wrap_pybind_function(warn)).def("made", made, "Factories");
  m.def("scaled", &scaled, py::arg("x"), py::arg("by") = 2.0, py::arg("bias") = py::none());
}
"""
ONE_ARGUMENT = "tensor int size float bool text scalar dtype device optional ints tensors pair shape overloaded".split()  # noqa: SIM905
X = torch.tensor([1.0, 2.0])
VALUES = [
    *(None, True, 0, -1, 2**31, 2**64, 1.0, 2.5, 1j, "cpu", "é", b"ab", np.int64(3), np.float32(1.5), np.True_),
    *(
        X,
        torch.tensor(3),
        torch.tensor(2.5),
        torch.nn.Parameter(X, requires_grad=False),
        torch.float16,
        torch.device("cpu"),
    ),
    *([], [1, 2], (1, 2.5), (1, 2, 3), [X, X], [X, None], torch.Size([4, 5]), range(2), {1, 2}, {1: 2}, np.arange(2)),
]


@pytest.fixture(scope="module")
def both(shimmed):
    fast = shimmed.load_inline("fast", SOURCE.replace("EXTRA", ""))
    assert shimmed.builds[-1].fallback_reason is None
    real = shimmed.load_inline("real", SOURCE.replace("EXTRA", 'm.attr("real") = py::int_(1);'))
    assert "full headers" in shimmed.builds[-1].fallback_reason
    return fast, real


def outcomes(both, name, *arguments, **keywords):
    def outcome(module):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = repr(getattr(module, name)(*arguments, **keywords))
            except Exception as error:
                result = type(error), str(error).partition("\nException raised from")[0]
        return result, [str(warning.message).partition(" (Triggered")[0] for warning in caught]

    return [outcome(module) for module in both]


@pytest.mark.parametrize("name", ONE_ARGUMENT)
def test_conversions(both, name):
    for value in VALUES:
        fast, real = outcomes(both, name, value)
        assert fast == real, value


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ((X,), {}),
        ((X, 3), {"bias": X}),
        ((), {"by": 4, "x": X}),
        ((), {}),
        ((X,), {"x": X}),
        ((X,), {"other": 1}),
        ((X, 1, None, 1), {}),
    ],
)
def test_keywords_and_defaults(both, arguments, keywords):
    fast, real = outcomes(both, "scaled", *arguments, **keywords)
    assert fast == real


def test_exceptions_warnings_and_results(both):
    calls = [(name, kind) for name in ("fail", "fail_wrapped") for kind in range(7)]
    for call in [*calls, ("warn",), ("made", X)]:
        fast, real = outcomes(both, *call)
        assert fast == real, call
    assert outcomes(both, "fail_wrapped", 1)[0][0] == (IndexError, "index")
    assert outcomes(both, "warn")[0] == ("None", ["careful"])
    assert both[0].made.__doc__ == both[1].made.__doc__


def test_no_reference_is_leaked(both):
    x = torch.ones(2)
    before = sys.getrefcount(x)
    for _ in range(10):
        assert both[0].tensors([x] * 200)[0] is x
        with pytest.raises(TypeError):
            both[0].tensors([x, 1])
    assert sys.getrefcount(x) == before


def test_a_profiler_sees_calls(both, shimmed):
    seen = []
    sys.setprofile(lambda frame, event, function: event == "c_call" and seen.append(function))
    both[0].int(1)
    sys.setprofile(None)
    assert both[0].int in seen
    assert both[0] in shimmed.loaded.modules
