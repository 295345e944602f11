"""The model card of an exported pipeline. It contains no local path."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from straightflow.models.families.diffusers_pipeline.flow import PipelineFlow

if TYPE_CHECKING:
    from straightflow.models.spec import ModelSpec

LORA_FILE = "pytorch_lora_weights.safetensors"

CARD_TEMPLATE = """\
---
library_name: diffusers
pipeline_tag: {task}
---

# A {nfe}-step generator

Made by Straightflow's `{recipe}` recipe, for images {width} pixels wide and {height} high. Any
license of its teacher and of its data applies to it too. It needs only diffusers. Run it here:

```python
import torch
from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained(".")
{call}
```

Keep the scheduler and `num_inference_steps={nfe}`: the weights are valid only for those steps.
"""
GUIDANCE_SECTION = """
Guidance is distilled into its weights, so keep `guidance_scale={scale}`. It has no safety checker.
"""
LORA_SECTION = """
## As a LoRA

The network in this directory has the adapters merged in. To load them into the teacher's pipeline:

```python
import torch
from diffusers import DiffusionPipeline, {scheduler}

pipe = DiffusionPipeline.from_pretrained({teacher})
pipe.scheduler = {scheduler}.from_pretrained(".", subfolder="scheduler")
pipe.load_lora_weights(".", weight_name="{file}")
{call}
```
"""
LORA_FILE_SECTION = """
## As one file

`straightflow export RUN --out lora.safetensors` writes a LoRA that needs nothing from here:

{usage}"""
CLASSES_SECTION = """
`class_labels` are indices into this list:

```json
{names}
```
"""


def render_model_card(
    spec: "ModelSpec", flow: PipelineFlow, lora_scheduler: str | None, lora_usage: str | None
) -> str:
    """Return the Markdown card, with code that samples the pipeline.

    Args:
        lora_scheduler: The scheduler's class, if the directory has ``LORA_FILE``.
        lora_usage: The instructions for the LoRA as one file, if it can be exported so.
    """
    condition = spec.data.condition
    nfe = len(spec.sampler.knots)
    height, width, _ = spec.data.sample_shape
    call = render_call(spec, flow, {"num_inference_steps": nfe})
    task = "text-to-image" if condition.text else "unconditional-image-generation"
    card = CARD_TEMPLATE.format(
        task=task, call=call, nfe=nfe, recipe=spec.recipe, height=height, width=width
    )
    if flow.schedule.pipeline:
        card += GUIDANCE_SECTION.format(scale=_get_guidance_scale(flow))
    if lora_scheduler:
        card += LORA_SECTION.format(
            teacher=quote_teacher(spec), scheduler=lora_scheduler, file=LORA_FILE, call=call
        )
    if lora_usage:
        card += LORA_FILE_SECTION.format(usage=lora_usage)
    if condition.classes:
        card += CLASSES_SECTION.format(names=quote_json(condition.classes))
    return card


def render_call(spec: "ModelSpec", flow: PipelineFlow, steps: Mapping[str, object]) -> str:
    """Return code that samples ``pipe``, with the arguments ``steps`` that select its steps."""
    arguments: dict[str, object] = {}
    if spec.data.condition.text:
        height, width, _ = spec.data.sample_shape
        arguments = {"prompt": "a photo of a cat", "height": height, "width": width}
    elif spec.data.condition.classes:
        arguments["class_labels"] = [0] if flow.schedule.pipeline else 0
    if flow.schedule.pipeline:
        arguments["guidance_scale"] = _get_guidance_scale(flow)
    arguments |= {**steps, **flow.architecture.call_options}
    return (
        "generator = torch.Generator().manual_seed(0)\n"
        f"image = pipe({format_arguments(arguments)}, generator=generator).images[0]"
    )


def format_arguments(arguments: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def quote_teacher(spec: "ModelSpec") -> str:
    """Return the base's hub name, or a placeholder for a local path."""
    assert spec.base is not None
    return quote_json("TEACHER" if Path(spec.base.source).is_absolute() else spec.base.source)


def _get_guidance_scale(flow: PipelineFlow) -> float:
    return flow.schedule.embedded_guidance if flow.schedule.embedded_guidance is not None else 1.0


def quote_json(value: object) -> str:
    """Return one line of JSON with no backtick, so that it cannot close a Markdown code fence."""
    return json.dumps(value).replace("`", r"\u0060")
