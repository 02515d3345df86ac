"""Fine-tuning: new heads, low-rank adapters, denser feature maps, and writing the result back."""

from gradir.finetune.dilation import dilate
from gradir.finetune.head import replace_head
from gradir.finetune.lora import add_lora
from gradir.finetune.merging import merge_lora
from gradir.finetune.peft import save_adapter
from gradir.finetune.writing import write_back

__all__ = ["add_lora", "dilate", "merge_lora", "replace_head", "save_adapter", "write_back"]
