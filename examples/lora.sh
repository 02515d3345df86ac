#!/bin/sh
# Tunes a language model on a text file with LoRA, and saves the adapter for PEFT too.
#
#   python examples/pretrained.py distilgpt2
#   python examples/tuning_data.py
#   sh examples/lora.sh out distilgpt2/model.onnx '*c_attn*'
#
# Over 4-bit weights, after python examples/pretrained.py smollm2:
#
#   sh examples/lora.sh out smollm2/model_q4.onnx '*[qv]_proj*'
set -euf
cd "$1"

# The tokenizer is the tokenizer.json beside the model.
gradir train "$2" -o tuned.onnx --data train.txt --validation val.txt \
    --loss next-token --lora 8 --lora-targets "$3" --optimizer adamw --lr 1e-3 --epochs 2 \
    --save-adapter adapter --history history.csv
