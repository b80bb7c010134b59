"""These recipes fetch or make the files of `published.py`, each with inputs such as users give."""

import json
import shutil
import tempfile
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import speech
from common import Photographs, photograph
from huggingface_hub import hf_hub_download

from autotune.bench import zoo
from autotune.cli.output import tell

MINILM, KOKORO = "Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX"
SCENE = "astronaut.png"
PARAGRAPH = (
    "The ferry leaves the harbour at seven and reaches the island two hours later. In winter the"
    " crossing is often rough, so the timetable allows for delays, and passengers who have a train"
    " to catch are advised to take the earlier boat. Bicycles travel free of charge. Cars must be"
    " booked a day ahead, and their drivers should arrive half an hour before departure. There is a"
    " small cafe on the upper deck, which serves breakfast until the lighthouse comes into view."
    " From the pier it is a short walk to the village, where a bus waits for those who are going on"
    " to the beaches in the north, or to the ruins of the old abbey."
)
TOKENS, DECODED_TOKENS = 128, 8


class Recipe(NamedTuple):
    write: Callable[[Path], object]
    inputs: Callable[[], dict[str, np.ndarray]]


def fetched(repository, name, path):
    shutil.copyfile(hf_hub_download(repository, name), path)


def paragraph():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    text = tokenizer.encode(PARAGRAPH)
    rows = text.ids, text.attention_mask, text.type_ids
    return {name: np.array([row]) for (name, _), row in zip(zoo.TOKENS, rows, strict=True)}


def optimized_minilm(path):
    from onnxruntime.transformers.optimizer import optimize_model

    source = hf_hub_download(MINILM, "onnx/model.onnx")
    model = optimize_model(source, "bert", num_heads=12, hidden_size=384)
    model.save_model_to_file(str(path))


def float16_minilm(path):
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")))
    model.convert_float_to_float16()
    model.save_model_to_file(str(path))


def four_bit_minilm(path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = onnx.load(hf_hub_download(MINILM, "onnx/model.onnx"))
    quantizer = MatMulNBitsQuantizer(source, block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


@cache
def recording():
    return speech.spoken(speech.with_onnx_runtime)


def spectrogram():
    return speech.encoder_inputs(recording())


@cache
def decoder_step():
    """Most of a transcription's steps are like this one: a token, after a cache of others."""
    inputs, _ = list(speech.decoder_steps(recording(), speech.with_onnx_runtime))[DECODED_TOKENS]
    return inputs


def kokoro_inputs():
    """A voice is a vector of 256 numbers. This one is drawn, which changes none of the work."""
    text = Path(hf_hub_download(KOKORO, "tokenizer.json")).read_text(encoding="utf-8")
    ids = [json.loads(text)["model"]["vocab"][symbol] for symbol in f"${speech.PHONEMES}$"]
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": np.array([ids]), "style": style, "speed": np.ones(1, np.float32)}


def normalized(size, name=SCENE):
    return {"image": np.ascontiguousarray(photograph(name, size)[1])}


def unit_range(size, name=SCENE):
    """Detectors take values from 0 to 1, and normalize them themselves."""
    pixels = photograph(name, size)[0].transpose(2, 0, 1)[None]
    return {"image": np.ascontiguousarray(pixels / np.float32(255))}


def export(model, inputs, outputs, path, *, dynamo=True):
    import torch

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            *(model.eval(), tuple(map(torch.from_numpy, inputs.values())), path),
            **{"input_names": list(inputs), "output_names": outputs},
            **{"dynamo": dynamo, "external_data": False, "verbose": False},
            opset_version=None if dynamo else 17,
        )


def untrained(make, inputs, outputs, *, dynamo=True):
    """Return the recipe of a network whose batch norms are calibrated on photographs."""

    def write(path):
        import torch

        from autotune.bench.architectures import seeded

        images = np.concatenate([inputs(name)["image"] for name in Photographs.NAMES])
        export(seeded(make, torch.from_numpy(images)), inputs(), outputs, path, dynamo=dynamo)

    return Recipe(write, inputs)


def vision(name, **options):
    import torchvision
    from other_networks import varied

    return varied(torchvision.models.get_model(name, **options))


def headless(name):
    return partial(vision, name, weights_backbone=None)


def faster_rcnn():
    """Untrained, it is equally unsure of every class, and so would detect nothing."""
    model = vision("fasterrcnn_mobilenet_v3_large_320_fpn", weights_backbone=None)
    model.roi_heads.box_predictor.cls_score.weight.mul_(8)
    return model


def topk_detector():
    from topk_detector import Detector

    return Detector()


def detr(path):
    from transformers import AutoModelForObjectDetection

    model = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    model.register_forward_hook(lambda _, __, output: (output.logits, output.pred_boxes))
    export(model, normalized(800), ["logits", "boxes"], path)


def quantized_resnet(form, path):
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    source = shutil.copyfile(zoo.NETWORKS["ResNet-50"].file(), path.with_name("float32.onnx"))
    options = {"per_channel": True, "activation_type": QuantType.QUInt8}
    quantize_static(source, path, Photographs(), QuantFormat[form], **options)


def whisper(name, inputs):
    return Recipe(partial(fetched, speech.WHISPER, f"onnx/{name}.onnx"), inputs)


def detector(make, outputs):
    """Only the TorchScript exporter takes torchvision's postprocessing."""
    return untrained(make, partial(unit_range, 320), outputs, dynamo=False)


RECIPES = {
    "minilm": Recipe(partial(fetched, MINILM, "onnx/model.onnx"), paragraph),
    "minilm-quantized": Recipe(partial(fetched, MINILM, "onnx/model_quantized.onnx"), paragraph),
    "minilm-optimized": Recipe(optimized_minilm, paragraph),
    "minilm-float16": Recipe(float16_minilm, paragraph),
    "minilm-4bit": Recipe(four_bit_minilm, paragraph),
    "whisper-encoder": whisper("encoder_model", spectrogram),
    "whisper-encoder-quantized": whisper("encoder_model_quantized", spectrogram),
    "whisper-decoder": whisper("decoder_model_merged", decoder_step),
    "whisper-decoder-quantized": whisper("decoder_model_merged_quantized", decoder_step),
    "piper": Recipe(partial(fetched, *speech.PIPER), speech.piper_inputs),
    "kokoro": Recipe(partial(fetched, KOKORO, "onnx/model.onnx"), kokoro_inputs),
    "resnet50-qdq": Recipe(partial(quantized_resnet, "QDQ"), partial(normalized, 224)),
    "resnet50-qoperator": Recipe(partial(quantized_resnet, "QOperator"), partial(normalized, 224)),
    "ssdlite": detector(headless("ssdlite320_mobilenet_v3_large"), ["boxes", "scores", "labels"]),
    "faster-rcnn": detector(faster_rcnn, ["boxes", "labels", "scores"]),
    "topk-detector": untrained(topk_detector, partial(unit_range, 640), ["detections"]),
    "deeplabv3": untrained(
        headless("deeplabv3_mobilenet_v3_large"), partial(normalized, 520), ["classes"]
    ),
    "lraspp": untrained(
        headless("lraspp_mobilenet_v3_large"), partial(normalized, 520), ["classes"]
    ),
    "swin-t": untrained(partial(vision, "swin_t"), partial(normalized, 224), ["logits"]),
    "detr": Recipe(detr, partial(normalized, 800)),
}


def files(name, folder):
    """Return the paths of a model and of its inputs, and first make them if they are missing."""
    paths = folder / f"{name}.onnx", folder / f"{name}.npz"
    if not all(path.exists() for path in paths):
        tell(f"Making {paths[0]}")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as drafts:  # No partial file is left.
            RECIPES[name].write(Path(drafts, paths[0].name))
            np.savez(Path(drafts, paths[1].name), **RECIPES[name].inputs())
            for path in paths:
                Path(drafts, path.name).replace(path)
    return paths
