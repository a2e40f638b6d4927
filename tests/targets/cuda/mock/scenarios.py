"""What the tests do on the mock GPU: `scenarios.py NAME ARGUMENTS` prints a result as JSON."""

import json
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stdout
from ctypes import byref, c_size_t, c_void_p, create_string_buffer
from dataclasses import asdict
from pathlib import Path

import numpy as np
from journal import driver, runtime, take_activity

from aotpack.runtime import LLM, SamplingParams
from aotpack.runtime.bench.measure import measure
from aotpack.runtime.errors import AotpackError
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import open_executor
from aotpack.targets.cuda.run import gpu
from aotpack.targets.cuda.run.driver import Driver
from support.pictures import noise, user

MOST_ROWS = 512
BATCHES = range(1, 65)
DECODE_STEPS = 3


def serve(path, has_vision):
    """Steps of every size, from loading to closing."""
    with LLM(path, device="cuda", enable_prefix_caching=False) as llm:
        phases = {"start": take_activity()}
        phases["decodes"] = [_decode(llm, requests) for requests in BATCHES]
        phases["prefills"] = [_prefill(llm, rows) for rows in range(1, MOST_ROWS + 1)]
        # Prompts join running requests, and some grow into a second block.
        _generate(llm, [1, 7, 100, 254, 255, 300, 500] * 3, max_tokens=8)
        if has_vision:
            chats = [user(noise(width, 64), "What is it?") for width in (64, 200)]
            llm.chat(chats, _greedy(3))
        phases["mixed"] = take_activity() | {"images": llm.stats().encoded_images}
    return phases | {"end": take_activity()}


def _decode(llm, requests):
    """The same prompts three times. Decode steps are all that sets the last two apart."""
    activities = {"requests": requests, "steps": DECODE_STEPS}
    for name, steps in [("first", DECODE_STEPS), ("again", DECODE_STEPS), ("prompts_only", 0)]:
        _generate(llm, [3] * requests, max_tokens=1 + steps)
        activities[name] = take_activity()
    return activities


def _prefill(llm, rows):
    """`logits` sends every row through the head too."""
    llm.logits([5] * rows)
    return {"rows": rows} | take_activity()


def steps_with(path, params, **options):
    """A prompt and three decode steps."""
    with LLM(path, device="cuda", **options) as llm:
        take_activity()
        llm.generate([[5] * 40], SamplingParams(max_tokens=4, ignore_eos=True, **params))
        return take_activity()


def steps_with_free_memory(path, free):
    Driver.free_memory = lambda _: free
    return steps_with(path, {}, kv_cache_memory=16 << 20)


def variant_of(path):
    from aotpack.targets.cuda.build.compiler import CudaCompiler  # which imports torch
    from aotpack.targets.cuda.build.lowerings import LOWERINGS

    return CudaCompiler("int8", {}, LOWERINGS).variants(Package.open(path))[0].runs_on


def load_beside_another(path):
    options, is_loaded = {"device": "cuda", "kv_cache_memory": 16 << 20}, threading.Event()

    def serve_on():
        while not is_loaded.is_set():
            _generate(first, [3], max_tokens=20)

    with LLM(path, **options) as first, ThreadPoolExecutor() as pool:
        serving = pool.submit(serve_on)
        try:
            LLM(path, **options).close()
        finally:
            is_loaded.set()
        serving.result()
    return take_activity()


def run_case(path, steps_path, blocks):
    """A package of one program, which fails to load if any of its nodes would run on the host."""
    gpu._SESSION_CONFIG["session.disable_cpu_ep_fallback"] = "1"
    package, options = Package.open(path), EngineOptions(device="cuda").for_executor()
    (program,) = package.manifest["programs"]
    with closing(open_executor(package, options)) as executor:
        executor.allocate_cache(blocks)
        for inputs in pickle.loads(Path(steps_path).read_bytes()):
            executor.run(program, inputs)
    return take_activity()


def rising_prompts(path, lengths, prompt_logprobs):
    """The device's memory in use after each length."""
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=prompt_logprobs)
    with LLM(path, device="cuda", enable_prefix_caching=False, kv_cache_memory=64 << 20) as llm:
        used = []
        for length in lengths:
            for _ in range(2):  # ONNX Runtime can plan a shape's memory when it meets it again
                llm.generate([[5] * length], params)
            used.append(take_activity()["memory"])
    return used


def fill_the_device(path, taken):
    """Serves with the default cache, while another program holds `taken` bytes."""
    if taken:
        runtime.cudaMalloc(byref(c_void_p()), c_size_t(taken))
    with LLM(path, device="cuda") as llm:
        _generate(llm, [MOST_ROWS] + [3] * max(BATCHES), max_tokens=3)
        return {"blocks": llm.stats().total_blocks} | take_activity()


def bench(path):
    options = {"device": "cuda", "max_model_len": 16}
    return asdict(measure(Package.open(path), options, rounds=1, profile=False)) | take_activity()


def read_and_keep():
    """Three reads of the device, of which the first is dropped."""
    device, buffer = Driver(0), c_void_p()
    runtime.cudaMalloc(byref(buffer), c_size_t(8))

    def read(number):
        floats = np.full(2, number, np.float32)
        driver.cuMemcpyHtoD_v2(buffer, c_void_p(floats.ctypes.data), c_size_t(8))
        return device.read(buffer.value, (1, 2))[0]

    first = read(1).ctypes.data
    kept = [read(2), read(3)]
    return {"reused": [x.ctypes.data == first for x in kept], "kept": [x.tolist() for x in kept]}


def resume_and_copy(path):
    """Serves a prompt twice. Then numbers the rows of each table of states, and copies a slot."""
    with LLM(path, device="cuda", max_num_seqs=2) as llm:
        results = [llm.generate([[5] * 300], _greedy(3))[0] for _ in range(2)]
        executor = llm._frontend.engine.executor
        kept = executor._programs["decoder"]._kept
        tables = [table for name, table in kept.items() if name.startswith("state.")]
        for table in tables:
            shape = table.shape()
            rows = np.arange(shape[0]).repeat(np.prod(shape[1:])).reshape(shape)
            table.update_inplace(rows.astype(table.numpy().dtype))
        executor.copy_state(2, 0)
        rows = [[np.unique(row).tolist() for row in table.numpy()[:6]] for table in tables]
    return {"cached": [x.num_cached_tokens for x in results], "rows": rows} | take_activity()


def load(path):
    try:
        LLM(path, device="cuda").close()
    except AotpackError as error:
        return {"error": type(error).__name__, "message": str(error)}
    return {"error": None}


def bare_product(bits, block_size, rows):
    """One MatMulNBits, with no aotpack."""
    import onnxruntime as ort
    from onnx import numpy_helper, parser

    width, groups = 256, 256 // block_size
    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        product (float16[rows, {width}] x) => (float16[rows, {width}] y) {{
            y = com.microsoft.MatMulNBits
                <K={width}, N={width}, bits={bits}, block_size={block_size}> (x, levels, scales)
        }}""")
    levels = np.zeros((width, groups, block_size * bits // 8), np.uint8)
    model.graph.initializer.append(numpy_helper.from_array(levels, "levels"))
    scales = np.ones((width, groups), np.float16)
    model.graph.initializer.append(numpy_helper.from_array(scales, "scales"))
    options = ort.SessionOptions()
    options.add_session_config_entry("ep.cuda.fpa_intb_gemm", "1")
    session = ort.InferenceSession(model.SerializeToString(), options, ["CUDAExecutionProvider"])
    session.run(None, {"x": np.zeros((rows, width), np.float16)})
    return take_activity()


def break_rules():
    """Calls that a GPU would refuse, or get wrong, with no ONNX Runtime."""
    stream, buffer, graph, kernel = c_void_p(), c_void_p(), c_void_p(), c_void_p()
    host, size = create_string_buffer(9), c_size_t(8)
    driver.cuMemAlloc_v2(byref(buffer), size)
    runtime.cudaStreamCreate(byref(stream))  # which gives this thread a context
    driver.cuMemAlloc_v2(byref(buffer), size)
    driver.cuMemcpyHtoD_v2(buffer, host, c_size_t(9))
    driver.cuModuleGetFunction(byref(kernel), None, b"kernel")
    driver.cuLaunchKernel(kernel, 1, 1, 1, 1024, 2, 1, 0, stream, None, None)
    driver.cuMemcpyDtoD_v2(buffer, buffer, size)
    driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, None, None)
    driver.cuCtxSynchronize()
    runtime.cudaStreamBeginCapture(stream, 0)
    driver.cuMemAlloc_v2(byref(c_void_p()), size)
    driver.cuMemcpyDtoHAsync_v2(host, buffer, size, stream)
    driver.cuMemsetD8_v2(buffer, 0, size)
    driver.cuStreamSynchronize(stream)
    runtime.cudaStreamEndCapture(stream, byref(graph))
    driver.cuMemFree_v2(buffer)
    runtime.cudaGraphLaunch(graph, stream)
    runtime.cudaMemPoolCreate(None, None)
    return take_activity()


def _generate(llm, lengths, max_tokens):
    llm.generate([[5] * length for length in lengths], _greedy(max_tokens))


def _greedy(max_tokens):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        result = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
    print(json.dumps(result))
