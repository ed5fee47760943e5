"""The shared arithmetic of processors, against torchvision and transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from skimage import data
from torchvision.transforms.v2 import functional
from transformers.image_utils import pil_torch_interpolation_mapping
from transformers.models.llama4 import image_processing_llama4 as llama4
from transformers.models.mllama.image_processing_mllama import get_optimal_tiled_canvas

from tests.prompts.factories import tone
from whimbrel.checkpoints.checkpoint import open_checkpoint
from whimbrel.core.errors import StartupError
from whimbrel.prompts.processors.base import Processor
from whimbrel.prompts.processors.gemma4 import Gemma4FeatureConfig, Gemma4ImageConfig, log_mel
from whimbrel.prompts.processors.llama4 import Llama4ImageConfig
from whimbrel.prompts.processors.qwen2_vl import Qwen2VLImageConfig, Qwen2VLVideoConfig
from whimbrel.prompts.transforms.mel import whisper_log_mel
from whimbrel.prompts.transforms.resize import resize, to_pixels
from whimbrel.prompts.transforms.tiles import best_grid

SPEECH = tone(16000, 2) * tone(16000, 2, 3) + np.random.default_rng(0).normal(0, 0.01, 32000).astype(np.float32)


@pytest.mark.parametrize("resample", [0, 1, 2, 3])
def test_resizing_gives_the_bytes_of_torchvision(resample):
    rng = np.random.default_rng(resample)
    least = np.array([0, 0, 15, 15])  # torchvision 0.29 corrupts its heap over smaller results
    cases = [(data.chelsea().transpose(2, 0, 1), size) for size in [(700, 512), (225, 150), (31, 300)]]
    for _ in range(40 if resample else 0):  # torchvision's nearest pixel is found in float32, so a tie can differ
        width, height, *size = (np.exp(rng.uniform(0, 6, 4)).astype(int) + least).tolist()
        cases.append((rng.integers(0, 2, (3, height, width), np.uint8) * 255, size))  # which makes the largest sums
    for pixels, (width, height) in cases:
        mode = pil_torch_interpolation_mapping[resample]
        expected = functional.resize(torch.from_numpy(pixels.copy()), [height, width], mode).numpy()
        assert np.array_equal(resize(pixels, (width, height), resample), expected), (pixels.shape, width, height)


@pytest.mark.parametrize("size", [(1, 1), (2, 700), (500, 1)])
def test_the_thinnest_results_are_near_pillows(size):
    image = Image.fromarray(data.chelsea())
    expected = to_pixels(image.resize(size, Image.Resampling.LANCZOS))
    assert np.abs(resize(to_pixels(image), size, Image.Resampling.LANCZOS) - expected.astype(int)).max() <= 1


def test_grids_are_those_of_llama4_and_mllama():
    canvases = torch.tensor(llama4.find_supported_resolutions(16, llama4.SizeDict(height=336, width=336)))
    sizes = np.exp(np.random.default_rng(0).uniform(3, 8.5, (200, 2))).astype(int).tolist()
    for width, height in [*sizes, (672, 672), (336, 1344), (560, 1120)]:
        for fill in (False, True):
            rows, columns = (llama4.get_best_fit((height, width), canvases, fill) // 336).tolist()
            assert best_grid((width, height), 336, 16, fill) == (columns, rows)
        rows, columns = (length // 560 for length in get_optimal_tiled_canvas(height, width, 4, 560))
        assert best_grid((width, height), 560, 4) == (columns, rows)


@pytest.mark.parametrize("changes", [{}, {"do_rescale": False}, {"do_normalize": True, "image_std": (0.2, 0.3, 0.4)}])
@pytest.mark.parametrize("kind", [Qwen2VLImageConfig, Llama4ImageConfig, Gemma4ImageConfig])
def test_levels_are_those_of_transformers(kind, changes):
    theirs = getattr(transformers, kind.__name__.replace("Config", "Processor"))(**changes)
    ramp = torch.arange(256, dtype=torch.uint8).repeat(1, 3, 1, 1)
    if kind is Llama4ImageConfig and not theirs.do_rescale:
        ramp = ramp.float()
    mean, deviation = tuple(theirs.image_mean), tuple(theirs.image_std)
    expected = theirs.rescale_and_normalize(
        ramp, theirs.do_rescale, theirs.rescale_factor, theirs.do_normalize, mean, deviation
    )
    assert np.array_equal(kind(**changes).levels(), expected.float().numpy().reshape(3, 256))


@pytest.mark.parametrize("num_mels", [80, 128])
def test_whispers_spectrogram_is_that_of_transformers(num_mels):
    expected = transformers.WhisperFeatureExtractor(num_mels)(SPEECH, sampling_rate=16000)["input_features"][0]
    assert np.abs(whisper_log_mel(SPEECH, num_mels) - expected.T).max() < 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"preemphasis": 0.97, "fft_overdrive": True, "min_frequency": 125.0, "frame_length_ms": 32.0},
        {"preemphasis": 0.9, "preemphasis_htk_flavor": False, "input_scale_factor": 2.0},
        {"feature_size": 2, "per_bin_mean": (1.0, 2.0), "per_bin_stddev": (3.0, 4.0)},
    ],
)
def test_gemmas_spectrogram_is_that_of_transformers(changes):
    made = transformers.Gemma4AudioFeatureExtractor(**changes)([SPEECH[:20011]])
    expected = made["input_features"][0][made["input_features_mask"][0]]
    np.testing.assert_allclose(log_mel(SPEECH[:20011], Gemma4FeatureConfig(**changes)), expected, atol=1e-3)


def video_config(folder, **files):
    for name, content in (files | {"config": {"model_type": "llama"}}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Processor(open_checkpoint(str(folder)), None).config_for("video", Qwen2VLVideoConfig)


def test_settings_are_read_from_the_newest_file_that_has_them(tmp_path):
    older = {"size": {"min_pixels": 1, "max_pixels": 2.0}, "resample": None}
    assert video_config(tmp_path, preprocessor_config=older).areas() == (1, 2)
    assert video_config(tmp_path, video_preprocessor_config={"min_pixels": 3}).areas() == (3, 768 * 28**2)
    newest = {"video_processor": {"size": {"shortest_edge": 5, "longest_edge": 6, "height": None}}}
    assert video_config(tmp_path, processor_config=newest).areas() == (5, 6)


def test_a_missing_file_and_a_wrong_value_are_named(tmp_path):
    with pytest.raises(StartupError, match=r"has no preprocessor_config\.json"):
        video_config(tmp_path)
    with pytest.raises(StartupError, match=r"video_preprocessor_config\.json .*image_std"):
        video_config(tmp_path, video_preprocessor_config={"image_std": [1, 0, 1]})
