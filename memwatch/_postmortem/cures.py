"""The cures, as data. For each cause, the first two whose conditions hold are given.

To add one, add a row above the more general ones for its cause. A text may name {holder}, the
variable at fault, and {line}, the line that allocated it.
"""

from typing import NamedTuple

from memwatch._holders.roots import HANDLED, LAST, OUTPUT, STORED


class Cure(NamedTuple):
    cause: str  # a Cause's key
    text: str
    # How much of the cause's bytes it would free, or 0 if that cannot be said.
    share: float = 1
    # Part of a file's path, and of a function's name there, on the stack that asked or allocated.
    file: str = ""
    function: str = ""


_TRAINER, _TRANSFORMERS = "/transformers/trainer.py", "/transformers/"
_EXPAND = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
_SMALLER = "Use a smaller batch or sequence, such as half"

# fmt: off
CURES = (
    # Leaks.
    Cure(HANDLED, "Retry after the except block has ended, not inside it"),
    Cure(STORED, "Keep str(error), not the exception, or clear its __traceback__"),
    Cure(LAST, "Clear it: set sys.last_traceback, last_value and last_exc to None"),
    Cure(OUTPUT, "Clear Out with %reset -f out, and end such cells with a semicolon"),
    Cure("cycle", "Break the cycle, for example with a weakref"),
    Cure("cycle", "Call gc.collect() every few steps"),
    Cure("checkpoint", "Delete {holder} once it is loaded, or load with map_location='cpu'"),
    Cure("loading", "Load with map_location='cpu', and then call load_state_dict"),
    Cure("idle copy", "Move {holder} to the CPU, or delete it"),
    Cure("older model", "Delete it and its optimizer before the next is made, or move it to the CPU"),
    Cure("cached casts", "Pass cache_enabled=False to autocast, or cast the model itself once"),
    Cure("result cache", "Give the cache a small maxsize, call its cache_clear(), or cache CPU tensors"),
    Cure("collected", "Set the Trainer's eval_accumulation_steps", 1, _TRAINER, "evaluation_loop"),
    Cure("collected", "Stop collecting them in {holder}, clear it, or move them to the CPU"),
    Cure("collected graphs", "Keep .item() or .detach() of each value in {holder}"),
    Cure("collected graphs", "If no backward pass needs them, compute them under torch.no_grad()"),
    Cure("carried graph", "Call .detach() on {holder} between steps, and drop any retain_graph=True"),
    Cure("retained graph", "Keep .detach() of {holder}, or delete it, and drop any retain_graph=True"),
    Cure("unused graph", "Run that code under torch.no_grad() or torch.inference_mode()"),
    Cure("ever larger", "Set the Trainer's eval_accumulation_steps", 1, _TRAINER, "evaluation_loop"),
    Cure("ever larger", "Pass it preprocess_logits_for_metrics", 0, _TRAINER, "evaluation_loop"),
    Cure("ever larger", "Move each piece to the CPU and join them once at the end, or keep only the latest"),
    Cure("piled up", "See what keeps the results of {line}, and keep .item(), .detach() or a CPU copy"),
    Cure("rising floor", "See which lines keep growing in `memwatch report`, and what holds them", 0),

    # One step that is too large.
    Cure("outlier", "Truncate or filter the longest inputs, or bucket batches by their total size"),
    Cure("outlier", "If it is meant to be that large, use a smaller batch", 0),
    Cure("foreach", "Set the Trainer's optim='adamw_torch_fused'", 1, _TRAINER),
    Cure("foreach", "Pass fused=True or foreach=False to the optimizer"),
    Cure("optimizer state", "Set the Trainer's optim='adafactor' or 'adamw_bnb_8bit'", 0.75, _TRAINER),
    Cure("optimizer state", "Use an optimizer with less state, such as an 8-bit one, Adafactor or plain SGD", 0.75),
    Cure("optimizer state", "Shard it with FSDP or ZeRO, or train fewer weights", 0),
    Cure("waiting graphs", "If their losses are independent, call backward() on each microbatch as soon as its forward ends"),
    Cure("waiting graphs", "If they make one loss, as an unrolled RNN's do, use fewer, or activation checkpointing", 0.5),
    Cure("idle graphs", "If no backward pass needs them, compute them under torch.no_grad()"),
    Cure("idle graphs", "Call backward() on each microbatch as soon as its forward ends"),
    Cure("growing cache", "Pass cache_implementation='offloaded' to generate()", 0.9, _TRANSFORMERS, "generate"),
    Cure("growing cache", "Limit the sequence's length or the batch, or clear it between sequences", 0),
    Cure("logits", "Pass logits_to_keep=1 to the model if only the last position is used", 1, _TRANSFORMERS),
    Cure("logits", "Slice out the positions that are used, such as the last, before the head or any upcast"),
    Cure("logits", "If all are used, compute them in chunks", 0.75),
    Cure("logits in training", "Set the Trainer's use_liger_kernel=True", 0.9, _TRAINER),
    Cure("logits in training", "Compute the head and the loss in chunks, or with a fused cross-entropy", 0.75),
    Cure("logits in training", _SMALLER, 0.5),
    Cure("attention", "Load the model with attn_implementation='sdpa'", 1, _TRANSFORMERS, "eager_attention"),
    Cure("attention", "Pass need_weights=False to MultiheadAttention", 1, "/torch/nn/", "multi_head_attention"),
    Cure("attention", "Use scaled_dot_product_attention with a fused kernel, which makes no such matrix"),
    Cure("attention", "Compute it in chunks of rows", 0.75),
    Cure("one tensor", "Check its shape for a broadcast that is not meant; if it is, compute it in chunks", 0.75),
    Cure("one tensor", "Use a smaller batch", 0),
    Cure("needless graph", "If this is inference, run it under torch.no_grad()"),
    Cure("needless graph", _SMALLER, 0.5),
    Cure("copy in use", "Keep that copy on the CPU"),
    Cure("copy in use", "Use a smaller batch", 0),
    Cure("activations", "Halve per_device_train_batch_size and double gradient_accumulation_steps", 0.5, _TRAINER),
    Cure("activations", "Call the model's gradient_checkpointing_enable()", 0.75, _TRANSFORMERS),
    Cure("activations", "Call the model's enable_gradient_checkpointing()", 0.75, "/diffusers/"),
    Cure("activations", _SMALLER, 0.5),
    Cure("activations", "Use activation checkpointing", 0.75),
    Cure("inference", _SMALLER, 0.5),
    Cure("other tensors", "Make {holder} smaller, or keep it on the CPU"),
    Cure("other tensors", "Use a smaller batch", 0),
    Cure("weights", "Load it with dtype='bfloat16', or with device_map='auto'", 0, _TRANSFORMERS, "from_pretrained"),
    Cure("weights", "Quantize the weights, or split the model over GPUs. A smaller batch cannot help", 0),
    Cure("trained weights", "Shard the model with FSDP, or train fewer weights. A smaller batch helps little", 0),
    Cure("no room outside", "Leave it room with set_per_process_memory_fraction(0.95), and use a smaller batch", 0),

    # Memory that torch has and cannot use.
    Cure("fragments, expandable", _EXPAND),
    Cure("fragments", "Allocate long-lived tensors before short-lived ones, and use fewer sizes"),
    Cure("other streams, expandable", _EXPAND),
    Cure("other streams, expandable", "Use fewer streams, since each has a cache of its own"),
    Cure("other streams", "Use fewer streams, since each has a cache of its own"),
    Cure("idle cache", "Call torch.cuda.empty_cache() first"),
    Cure("idle cache", "Leave it room with torch.cuda.set_per_process_memory_fraction(0.95)", 0),
    Cure("graph pools", "Capture graphs into one shared pool, or reset those that are no longer needed", 0),
    Cure("memory pool", "Delete each MemPool that is no longer needed, or make it with use_on_oom=True"),

    # Memory outside torch.
    Cure("CuPy", "Call cupy.get_default_memory_pool().free_all_blocks() once its arrays are gone"),
    Cure("CuPy", "Give it torch's allocator with cupy.cuda.set_allocator()"),
    Cure("JAX", "Set XLA_PYTHON_CLIENT_PREALLOCATE=false, or JAX_PLATFORMS=cpu if it needs no GPU"),
    Cure("TensorFlow", "Set TF_FORCE_GPU_ALLOW_GROWTH=true, or hide the GPUs with tf.config.set_visible_devices([], 'GPU')", 0),
    Cure("cuFFT", "Call torch.backends.cuda.cufft_plan_cache.clear(), or lower its max_size", 0),
    Cure("NCCL", "Make fewer process groups, or lower NCCL_BUFFSIZE and NCCL_MAX_NCHANNELS", 0),
    Cure("unknown library", "Look at the job's other GPU libraries, such as ONNX Runtime, TensorRT or DALI", 0),
    Cure("other ranks", "Call torch.cuda.set_device(local_rank) before any other CUDA call, and give torch.load a map_location"),
    Cure("neighbour", "Stop them, or choose another GPU"),
    Cure("either", "Run nvidia-smi on the host while the job runs", 0),

    # Where the evidence is not enough.
    Cure("leak or step", "Try a smaller batch. If that only fails later, it is a leak", 0),
    Cure("nothing", "Read the report's parts, and run again with MEMWATCH_TIMELINE to see each step", 0),
)
# fmt: on
