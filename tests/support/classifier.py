"""A tiny random classifier, in the place of the default judge's entailment model."""

import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = "[PAD] [UNK] [CLS] [SEP] [ SEP ] This text talks about cats . the cat sat dog ran".split()  # noqa: SIM905
LONGEST = 24


def save_classifier(folder, labels=("contradiction", "ENTAILMENT", "neutral"), kind=tf.BertForSequenceClassification):
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=LONGEST, **special).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.BertConfig(vocab_size=len(WORDS), id2label=dict(enumerate(labels)), initializer_range=0.5, **sizes)
    torch.manual_seed(0)
    model = kind(config).eval()
    model.save_pretrained(folder)
    return model
