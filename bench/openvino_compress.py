"""Rounds an exported model's weights, with optimum-intel's defaults: openvino_compress FOLDER BITS OUT."""

import shutil
import sys

from optimum.intel import OVModelForVisualCausalLM, OVWeightQuantizationConfig


def main() -> None:
    folder, bits, out = sys.argv[1:]
    config = OVWeightQuantizationConfig(bits=int(bits))
    model = OVModelForVisualCausalLM.from_pretrained(folder, quantization_config=config, compile=False)
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns("*_model.bin"))  # for the tokenizer's files
    model.save_pretrained(out)


if __name__ == "__main__":
    main()
