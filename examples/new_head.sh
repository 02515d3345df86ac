#!/bin/sh
# Gives an ImageNet ResNet a head for ten digits, and tunes it on a folder of images.
#
#   python examples/pretrained.py resnet-18
#   python examples/tuning_data.py
#   sh examples/new_head.sh out
set -eu
cd "${1:-out}"

# digits/train is trained on, and digits/val is measured after each epoch.
gradir train resnet-18/model.onnx -o digits.onnx --data digits --head 10 --dynamic-batch \
    --loss cross-entropy --optimizer adamw --lr 2e-4 --schedule cosine --warmup 10 --epochs 2 \
    --history digits.csv
