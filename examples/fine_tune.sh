#!/bin/sh
# Teaches a classifier that knows upright digits to read them sideways, from the command line.
#
#   python examples/classifier.py
#   sh examples/fine_tune.sh out
set -eu
cd "${1:-out}"

gradir inspect classifier.onnx

# x_train and y_train are trained on; x_test and y_test are measured after each epoch.
gradir train classifier.onnx -o tuned.onnx --data sideways.safetensors \
    --loss cross-entropy --optimizer adam --lr 0.01 --epochs 5 --freeze 'conv1/*'

# The tuned model has the original's inputs and outputs.
gradir run tuned.onnx --data sideways.safetensors:x_test -o predictions.npy
