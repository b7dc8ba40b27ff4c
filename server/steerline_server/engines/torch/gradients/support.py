"""Which models a gradient can pass through.

A layer that passes none on raises no error. The stream still carries a gradient around it, and that is wrong unseen.
"""

from transformers import PreTrainedModel


def why_no_gradients(model: PreTrainedModel, dtype: str) -> str:
    """Returns the refusal, or '' if there is none. `dtype` is as Info has it, and the model has run at least once."""
    _dtype, _plus, quantisation = dtype.partition("+")
    if quantisation not in ("", "bitsandbytes"):
        return (
            f"a model that is quantised with {quantisation} does not support 'gradients'; use the unquantised model, "
            "or one that is quantised with bitsandbytes"
        )
    # At a 4-bit layer's first use, bitsandbytes may repack it for a kernel that has no backward pass.
    quantisations = (getattr(weight, "quant_state", None) for weight in model.parameters())
    if any(getattr(state, "packing_format_for_cpu", False) for state in quantisations):
        return (
            "on a CPU with bfloat16 units, a model in bitsandbytes' 4 bits does not support 'gradients'; use the "
            "unquantised model, or one in 8 bits"
        )
    return ""
