"""The names that the released manual shows. Removing one takes an upgrade step in the changelog."""

import dataclasses
import inspect
import pkgutil

import pytest

from towers.cli.main import parser_of
from towers.internals.other_names import flags_of
from towers.training.hook import Start, Step

# For a function, its parameters. For a class, its members.
NAMES = {
    "towers:train": "model data val_data hooks config settings",
    "towers:evaluate": "model_dir data model split checkpoint report settings",
    "towers:predict": "model_dir images output_dir model checkpoint settings",
    "towers:crossval": "model data folds hooks config settings",
    "towers:export": "model_dir export_dir model checkpoint format optimize_for threshold min_area",
    "towers:check": "model data num_gpus settings",
    "towers:assign_to_device": "",
    "towers:average_gradients": "",
    "towers:UserError": "",
    "towers:TrainingError": "",
    "towers:Model": "tower stages stages_for image_size image_scale read_data initial_weights "
    "on_trained task",
    "towers:KerasModel": "build inputs outputs preprocess loss weights_seed",
    "towers:Context": "training stage num_classes dtype num_kinds progress trains has_trained "
    "all_sum all_gather position real random_uniform update reusable notice",
    "towers:Outputs": "losses predictions metrics",
    "towers:Loss": "values weights",
    "towers:Stage": "name loss scopes needs optional turns collect batch_size train_steps epochs "
    "optimizer momentum nesterov learning_rate warmup schedule rate_scales weight_decay clip_norm "
    "average_decay gradient_transforms balance augment mask_dilation window whole_share views",
    "towers:Turn": "loss scopes",
    "towers:Collect": "fit sums gathers",
    "towers:Rule": "slots update",
    "towers:Hook": "state restore begin end reads",
    "towers:Task": "predictions key_metric measure summarize columns mask overlay review panels "
    "exported",
    "towers:Source": "get lacks_mask",
    "towers:Dataset": "train val test class_names name",
    "towers:Layout": "name read",
    "towers.layers:batch_norm": "context per_tower",
    "towers.layers:instance_norm": "",
    "towers.layers:group_norm": "groups",
    "towers.layers:dropout": "context rate",
    "towers.layers:conv2d": "",
    "towers.tasks.review:Review": "headlines charts galleries",
    "towers.models.segdecnet:SegDecNet": "backbone mask_head decision_head mask_loss decision_loss "
    "mask_target width features hard_cells outlines decision_weight defect_kinds pretrained",
    "towers.models.patchcore:PatchCore": "pretrained memory",
    "towers.models.unet:UNet": "widths dropout",
    "towers.models.convnet:ConvNet": "label_smoothing",
    "towers.models.vgg:VGG16": "trunk width pretrained dropout",
    **{f"towers.models.resnet:ResNet{n}": "trunk width pretrained" for n in (18, 34, 50)},
}
FLAGS = {
    "data": "json data_dir kind model preview layout encoding skip_bad value_range "
    "image_size seed split_seed val_fraction folds_file fold",
    "train": "json export_dir config hook set pretrained model data_dir layout encoding "
    "value_range skip_bad model_dir stage seed split_seed image_size scale tile roi "
    "folds_file fold val_fraction target_recall false_alarm_rate threshold min_area "
    "max_masks init_from init_scopes num_gpus device placement batch_size_per_gpu "
    "accumulate shards precision tf32 xla timeout cache_gb feature_cache_gb "
    "steps_per_eval steps_per_checkpoint steps_per_log keep_checkpoints patience "
    "profile optimizer learning_rate rate_scales reference_batch momentum nesterov "
    "schedule warmup weight_decay clip_norm average_decay batch_size train_steps "
    "epochs balance augment mask_dilation window whole_share views",
    "evaluate": "json model_dir model checkpoint split report data_dir layout encoding skip_bad "
    "folds_file batch_size threshold min_area num_gpus device placement precision "
    "tf32 xla timeout",
    "predict": "json images data_dir output_dir model_dir model checkpoint batch_size "
    "threshold min_area num_gpus device placement precision tf32 xla timeout",
    "crossval": "folds folds_file model data_dir",
    "compare": "json runs split",
    "check": "json config num_gpus batch_size_per_gpu set pretrained model data_dir stage "
    "image_size seed device placement shards accumulate precision tf32 xla timeout",
    "diagnose": "json report num_gpus steps set pretrained model data_dir image_size "
    "batch_size_per_gpu device precision tf32",
    "prepare": "json data_dir output_dir kind shard_size runner layout encoding skip_bad",
    "export": "json model_dir model checkpoint export_dir format optimize_for threshold min_area",
    "serve": "json export_dir name host port poll_seconds max_batch max_body_mb "
    "max_body_seconds max_instances max_pixels max_request_pixels max_queue "
    "shutdown_seconds",
}


def members(thing):
    if not inspect.isclass(thing):
        return set(inspect.signature(thing).parameters)
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    return {*dir(thing), *(field.name for field in fields)}


@pytest.mark.parametrize("name", NAMES)
def test_it_has_what_the_manual_shows(name):
    assert set(NAMES[name].split()) <= members(pkgutil.resolve_name(name))


def test_hooks_are_told_what_the_manual_shows():
    told = "stage step last_step losses learning_rate gradient_norm skipped validation pictures"
    assert {*told.split(), "is_logged", "tensors", "scale_rate"} <= members(Step)
    assert {"model_dir", "stage", "settings", "is_chief"} <= members(Start)


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    assert set(FLAGS[command].split()) <= {flag.dest for _, flag in flags_of(parser_of(command))}
