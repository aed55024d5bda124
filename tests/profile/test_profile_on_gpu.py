from concurrent.futures import ThreadPoolExecutor

import pytest

from kerneljudge.profile.profiler import profile
from kerneljudge.profile.summary import MODEL_CHARACTERS, describe

pytestmark = pytest.mark.gpu

SIZE = 1 << 24
CUDA = '''\
import torch
from torch.utils.cpp_extension import load_inline

cuda = r"""
KERNELS
torch::Tensor run(torch::Tensor input, std::string study) {
    auto output = torch::empty_like(input);
    float *x = input.data_ptr<float>(), *y = output.data_ptr<float>();
    if (study == "streaming") streaming<<<1 << 14, 256>>>((float4*)x, (float4*)y, 1 << 22);
    if (study == "arithmetic") arithmetic<<<8192, 256>>>(x, y);
    if (study == "serial") serial<<<4, 256>>>(x, y, 16384);
    if (study == "tiny") for (int i = 0; i < 50; ++i) tiny<<<1, 128>>>(x, y);
    if (study == "strided") strided<<<65536, 256>>>(x, y, 4096);
    if (study == "conflicted") conflicted<<<4096, dim3(32, 32)>>>(x, y);
    if (study == "spilling") spilling<<<1024, 1024>>>(x, y);
    if (study == "overrun") overrun<<<1, 128>>>(x, y, input.numel() - 100);
    if (study == "far") overrun<<<1, 128>>>(x + (1LL << 40), y, 0);
    if (study == "racing") racing<<<1, 128>>>(x, y);
    if (study == "hoarding") {
        float *kept;
        cudaMalloc(&kept, 100000000);
        streaming<<<1 << 14, 256>>>((float4*)x, (float4*)y, 1 << 22);
        cudaFree(kept);
    }
    return output;
}
"""
extension = load_inline("studies", "torch::Tensor run(torch::Tensor, std::string);", cuda, functions=["run"])


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.run(x, "STUDY")
'''
TRITON = """\
import torch
import triton
import triton.language as tl


@triton.jit
def doubled(x, y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at))


class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        doubled[(x.numel() // 1024,)](x, y, 1024)
        return y
"""
DIAGNOSES = {
    "streaming": ("memory", "memory_roof"),
    "arithmetic": ("compute", "compute_roof"),
    "serial": ("latency", "few_blocks"),
    "tiny": ("launch", "launches"),
    "strided": ("memory", "uncoalesced"),
    "conflicted": ("memory", "bank_conflicts"),
    "spilling": ("memory", "spills"),
}


@pytest.fixture(scope="module")
def study(data):
    return lambda name: CUDA.replace("KERNELS", (data / "kernels.cu").read_text()).replace("STUDY", name)


@pytest.fixture(scope="module")
def profiles(gpu_judge, doubling, study):
    """Started together, since each waits seconds for its own Nsight Compute."""
    with ThreadPoolExecutor(len(DIAGNOSES)) as threads:
        return {name: threads.submit(profile, gpu_judge, doubling(SIZE), study(name)) for name in DIAGNOSES}


@pytest.mark.parametrize("name", DIAGNOSES)
def test_each_study_gets_its_diagnosis(profiles, name):
    found = profiles[name].result()
    text = describe(found, MODEL_CHARACTERS)
    assert not found.unmeasured, text
    assert (found.bound, found.hints[0].kind) == DIAGNOSES[name], text
    assert found.candidate_energy.power_w > 0.9 * found.candidate_energy.idle_power_w > 0


def test_memory_from_cuda_malloc_is_counted(gpu_judge, doubling, study):
    verdict = gpu_judge.evaluate(doubling(SIZE), study("hoarding"))
    assert verdict.candidate_trace.peak_bytes == 4 * SIZE + 100_000_000, verdict.message


def test_a_triton_kernel_is_profiled_and_disassembled(gpu_judge, doubling, tools_on):
    call = tools_on(gpu_judge, doubling(SIZE))
    result = call("profile_kernel", kernel_code=TRITON)
    assert result.profile.kernels[0].bound == "memory", result.text
    assert result.profile.kernels[0].hot_lines[0].line == 9
    assert "LDG.128" in call("disassemble_kernel").text


def test_the_sanitizer_names_the_lines(gpu_judge, doubling, tools_on, study):
    def text(tool, code):
        return tools_on(gpu_judge, doubling(SIZE))(tool, kernel_code=code).text

    cases = [
        ("sanitize_kernel", study("overrun"), "`y[i] = x[i + n];`"),
        ("sanitize_kernel", study("racing"), "`row[threadIdx.x] = x[threadIdx.x];`"),
        ("sanitize_kernel", TRITON.replace("x + at", "x + at + 8"), "candidate.py line 9"),
        ("sanitize_kernel", TRITON, "memcheck: no illegal access.\nracecheck: no race"),
        ("run_correctness", study("far"), "`y[i] = x[i + n];`"),
    ]
    tools, codes, expected = zip(*cases, strict=True)
    with ThreadPoolExecutor(len(cases)) as threads:
        for found, wanted in zip(threads.map(text, tools, codes), expected, strict=True):
            assert wanted in found
