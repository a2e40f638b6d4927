"""Video files as people have them, and those that are refused."""

import io
import subprocess
import sys
from functools import partial

import av
import httpx
import numpy as np
import pytest
from PIL import Image, ImageOps

from aotpack.runtime import LLM, OptionError, RequestError
from aotpack.runtime.inputs.images import prompts, sources
from aotpack.runtime.inputs.images.errors import MediaError
from aotpack.runtime.inputs.images.video import container, packet_index
from aotpack.runtime.inputs.images.video import file as video_file
from aotpack.runtime.inputs.prompts import InputProcessor
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from support.clips import (
    LOSSLESS,
    encoded,
    moving_circle,
    noisy_frames,
    number_on,
    numbered_frames,
    video,
    video_url,
)
from support.pictures import noise, saved, user
from support.server import serving

OPEN_GROUPS = "open-gop=1:keyint=12:scenecut=0:bframes=3:b-adapt=0"
FORMS = {
    "MP4": {"g": "12"},
    "MP4 with open groups": {"x264-params": OPEN_GROUPS},
    "MP4 in fragments": {"g": "12", "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "MP4 of AV1": {"g": "12", "codec": "libsvtav1"},
    "MOV of 10-bit HEVC": {
        "container": "mov",
        "codec": "libx265",
        "pixels": "yuv420p10le",
        "x265-params": "log-level=none:keyint=12",
    },
    "MKV": {"g": "12", "container": "matroska"},
    "WebM": {"g": "12", "container": "webm", "codec": "libvpx-vp9"},
    "a browser's WebM": {"g": "12", "container": "webm", "codec": "libvpx", "muxer": {"live": "1"}},
}
CLIP = encoded(moving_circle(20, 96, 64))


def opened(content):
    return video_file.VideoFile(partial(io.BytesIO, content))


def frames_of(content, indices):
    return [frame for frame in opened(content).frames(indices) if frame]


def maker_of(path, **options):
    return InputProcessor(Package.open(path), EngineOptions(**options))


def digests(prompt):
    return prompt.token_ids, [piece.digest for piece in prompt.images]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_wanted_frames_and_skips_most_others(form):
    clip, wanted = (
        opened(encoded(numbered_frames(100, 64, 64), 30, **FORMS[form])),
        [0, 0, 11, 47, 99],
    )
    assert clip.timeline == (100, 30, 100 / 30)
    steps = list(clip.frames(wanted))
    assert [number_on(frame) for frame in steps if frame] == wanted
    assert steps.count(None) < 45


@pytest.mark.parametrize(
    "form", [{}, {"container": "matroska"}, {"container": "webm", "codec": "libvpx"}]
)
def test_with_a_variable_rate_a_frame_is_the_one_on_show_at_its_time(form):
    times = [*range(0, 1000, 25), *range(1000, 5000, 500), 4975]  # 40 a second, and then 2
    clip = opened(encoded(numbered_frames(len(times)), 40, times=times, **form))
    assert clip.timeline.seconds == pytest.approx(5, abs=0.5)
    wanted = [round(seconds * clip.timeline.fps) for seconds in (0, 1.25, 2.25, 4.25)]
    assert [number_on(frame) for frame in clip.frames(wanted) if frame] == [0, 40, 42, 46]


def test_a_gif_keeps_its_delays_and_what_earlier_frames_drew():
    first, *rest = map(Image.fromarray, numbered_frames(4))
    gif = saved(first, "GIF", save_all=True, append_images=rest, duration=[100, 100, 100, 900])
    assert opened(gif).timeline == pytest.approx((12, 10, 1.2))
    assert list(map(number_on, frames_of(gif, [0, 1, 2, 3, 11]))) == [0, 1, 2, 3, 3]


def test_every_slide_of_a_screens_recording_can_be_reached():
    content = encoded(numbered_frames(5), 1, "matroska", times=[0, 2000, 30_000, 35_000, 90_000])
    shown = frames_of(content, range(opened(content).timeline.frames - 1))
    assert sorted(set(map(number_on, shown))) == [0, 1, 2, 3]


def test_keyframes_that_only_begin_a_picture_still_give_the_right_frames():
    options = {"x264-params": "intra-refresh=1:keyint=30:scenecut=0", "tune": "zerolatency"}
    content, wanted = encoded(numbered_frames(120, 320, 64), 30, **options), list(range(0, 120, 9))
    assert list(map(number_on, frames_of(content, wanted))) == wanted


def test_a_copy_that_starts_inside_an_open_group_loses_only_the_frames_before_it():
    source, copy = encoded(numbered_frames(40), **FORMS["MP4 with open groups"]), io.BytesIO()
    muxer = {"avoid_negative_ts": "disabled"}
    with av.open(io.BytesIO(source)) as whole, av.open(copy, "w", "matroska", muxer) as output:
        stream = output.add_stream_from_template(whole.streams.video[0])
        packets = [packet for packet in whole.demux() if packet.size]
        first, start = [(i, x.pts) for i, x in enumerate(packets) if x.is_keyframe][1]
        for packet in packets[first:]:
            packet.stream, packet.pts, packet.dts = stream, packet.pts - start, packet.dts - start
            output.mux(packet)
    assert list(map(number_on, frames_of(copy.getvalue(), [0, 27]))) == [12, 39]


def test_transparency_is_laid_on_white():
    pixels = np.zeros((1, 32, 32, 4), np.uint8)
    pixels[:, :16, :, 3] = 255
    (frame,) = frames_of(encoded(pixels, **LOSSLESS | {"pixels": "rgba"}), [0])
    assert (frame.getpixel((0, 0)), frame.getpixel((0, 31))) == ((0, 0, 0), (255, 255, 255))


def test_a_trimmed_video_starts_where_its_edit_says():
    times = [100 * index - 500 for index in range(20)]
    content = encoded(numbered_frames(20), times=times)
    assert opened(content).timeline.frames == 15
    assert list(map(number_on, frames_of(content, [0, 14]))) == [5, 19]


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turn", [0, 90, 180, -90])
def test_a_phones_rotation_gives_what_an_upright_video_does(turn, mirror, package):
    stored = [Image.fromarray(frame) for frame in noisy_frames(4, 100, 40)]
    upright = [frame.rotate(turn, expand=True) for frame in stored]
    upright = map(ImageOps.mirror, upright) if mirror else upright
    clips = encoded(stored, turn=turn, mirror=mirror, **LOSSLESS), encoded(upright, **LOSSLESS)
    turned, plain = (maker_of(package("qwen3_vl")).from_messages(user(video(x))) for x in clips)
    assert digests(turned) == digests(plain)


def test_a_path_bytes_and_urls_give_the_same(package, tmp_path):
    (file := tmp_path / "wrong name.m3u8").write_bytes(CLIP)
    maker = maker_of(package("qwen3_vl"), allowed_local_media_path=tmp_path)
    parts = [video(CLIP), video(file), video(file.as_uri()), video_url(CLIP)]
    first, *others = (digests(maker.from_messages(user(part))) for part in parts)
    assert others == [first] * 3


def test_a_single_frame_is_a_video_too(package):
    for name in ("qwen2_vl", "qwen3_vl", "smolvlm2"):
        prompt = maker_of(package(name)).from_messages(user(video(saved(noise(60, 40), "GIF"))))
        assert len(prompt.images) == 1


def only_sound():
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as output:
        stream = output.add_stream("pcm_s16le", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
        frame.sample_rate = 8000
        output.mux(stream.encode(frame))
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "it is empty"),
        (lambda: saved(noise(9, 9)), "not a video; the supported video formats are MP4"),
        (lambda: saved(noise(64, 64), "AVIF"), "not a video"),
        (lambda: b"ffconcat version 1.0\nfile other.mp4\n", "not a video"),
        (lambda: b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.mp4\n", "not a video"),
        (lambda: CLIP[: len(CLIP) // 2], "damaged or cut short"),
        (lambda: encoded(numbered_frames(90), 10, "matroska")[:-900], "it is cut short"),
        (lambda: encoded(numbered_frames(2), **{"x264-params": "colormatrix=YCgCo"}), "colour"),
        (only_sound, "no video track"),
        (
            lambda: encoded(noisy_frames(2, 64, 64), 10, "mov", "svq1", "yuv410p"),
            "codec is not supported",
        ),
        (lambda: encoded(numbered_frames(2), times=[0, 15_000_000], **LOSSLESS), "limit is 14,400"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_says_why(make, message):
    with pytest.raises(MediaError, match=message):
        frames_of(make(), [0])


def test_a_download_that_stopped_is_not_taken_for_a_shorter_video(tmp_path):
    whole = looped(CLIP, 1, tmp_path / "a.mp4").read_bytes()
    assert opened(whole).timeline.frames == 20
    for missing in range(1, 300, 7):
        with pytest.raises(MediaError, match="cut short"):
            opened(whole[:-missing])


def test_a_playlist_that_passes_for_a_video_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(container, "is_video", lambda _: True)
    (tmp_path / "other.mp4").write_bytes(CLIP)
    playlist = b"ffconcat version 1.0\nfile other.mp4\n"
    with av.open(io.BytesIO(playlist)) as unguarded:
        assert len(list(unguarded.decode())) == 20
    with pytest.raises(MediaError):
        opened(playlist)


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (sources, "MAX_STREAMED_BYTES", "larger than the limit"),
        (packet_index, "MAX_FRAMES", "more frames than the limit"),
        (packet_index, "MAX_SECONDS", "it lasts 2 seconds"),
        (container, "MAX_FRAME_PIXELS", "96x64 pixels"),
        (video_file, "MAX_DECODED_PIXELS", "pixels to decode"),
    ],
)
def test_limits_refuse_before_any_frame_is_taken(
    module, limit, message, package, tmp_path, monkeypatch
):
    (file := tmp_path / "a.mp4").write_bytes(CLIP)
    monkeypatch.setattr(module, limit, 1)
    monkeypatch.setattr(video_file, "_upright", None)
    with pytest.raises(RequestError, match=f"cannot use the video .*a.mp4: .*{message}"):
        maker_of(package("qwen3_vl")).from_messages(user(video(file)))


@pytest.mark.parametrize(
    ("name", "parts", "options", "message"),
    [
        ("qwen3_vl", [video(CLIP)] * 9, {}, "9 videos, and the limit is 8"),
        ("qwen3_vl", [video(CLIP)], {"fps": 0}, "mm_processor_kwargs: fps must be"),
        ("qwen3_vl", [video(CLIP)], {"fps": float("nan")}, "fps must be"),
        ("qwen3_vl", [video(CLIP, num_frames=10**6)], {}, r"content\[0\]: num_frames must be"),
        ("qwen3_vl", [video(CLIP, video_start=1)], {}, "and not 'video_start'"),
        ("qwen3_vl", [video([noise(9, 9)])], {}, "give a file"),
        ("qwen2_vl", [video(CLIP)], {"fps": 10, "min_pixels": 10**5}, "videos alone take"),
        ("qwen2_vl", [video(CLIP), "<|video_pad|>"], {}, "no text may hold it"),
        ("smolvlm2", ["<image>", video(CLIP)], {}, "no text may hold it"),
        ("smolvlm", [video(CLIP)], {}, "this model takes text and image_url"),
        ("qwen3_vl", [CLIP], {}, "send it as a video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_cannot_be_served_says_why(name, parts, options, message, package):
    with pytest.raises(RequestError, match=message):
        maker_of(package(name)).from_messages(user(*parts), None, options)


def test_a_slow_video_is_told_unless_its_size_was_chosen(package, caplog, monkeypatch):
    monkeypatch.setattr(prompts, "_MANY_TOKENS", 8)
    maker_of(package("qwen3_vl"), max_video_pixels=10**6).from_messages(user(video(CLIP)))
    assert not caplog.messages
    maker_of(package("qwen3_vl")).from_messages(user(video(CLIP)))
    assert "A video takes 12 tokens" in caplog.text and "--max-video-pixels" in caplog.text


def test_video_options_are_refused_for_a_model_that_takes_none(package):
    with pytest.raises(OptionError, match="--fps"):
        LLM(package("smolvlm"), fps=2)


@pytest.mark.parametrize("name", ["qwen3_vl", "smolvlm2"])
def test_a_placeholder_stays_text_when_special_tokens_are_split(name, package):
    plain, splitting = (maker_of(package(name), split_special_tokens=x) for x in (False, True))
    messages = user(video(CLIP), "Hello")
    assert digests(splitting.from_messages(messages)) == digests(plain.from_messages(messages))
    prompt = splitting.from_messages(user(video(CLIP), splitting.placeholders["video"]))
    assert len(prompt.images) == 2


def test_without_the_media_extra_the_message_says_what_to_install(package, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, video_file.__name__)
    with pytest.raises(RequestError, match=r"\.\[media\]"):
        maker_of(package("qwen3_vl")).from_messages(user(video(CLIP)))


def test_the_server_takes_a_video_and_counts_its_frames_against_the_image_memory(package):
    def post(clip, **options):
        body = {"messages": user(video_url(clip)), "max_tokens": 2, "mm_processor_kwargs": options}
        return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60)

    large = encoded(moving_circle(2, 2560, 1440), preset="ultrafast")
    with serving(package("qwen3_vl"), "--image-memory", "256M") as server:
        few, many = (post(CLIP, num_frames=n).json()["usage"]["prompt_tokens"] for n in (2, 8))
        assert few < many
        assert "--image-memory" in post(large).json()["error"]["message"]
        assert post(CLIP[:900]).status_code == 400


PEAK = """
import sys
from pathlib import Path
from aotpack.runtime import LLM, SamplingParams
with LLM(sys.argv[1], num_frames=16) as llm:
    content = [{"type": "video", "video": Path(sys.argv[2])}]
    (result,) = llm.chat([{"role": "user", "content": content}], SamplingParams(max_tokens=1))
    assert llm.stats().encoded_images == 8
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


def looped(content, times, path):
    with (
        av.open(io.BytesIO(content)) as source,
        av.open(path, "w", options={"movflags": "faststart"}) as output,
    ):
        stream, own = output.add_stream_from_template(source.streams.video[0]), source.streams[0]
        packets = [(bytes(x), x.pts, x.dts, x.is_keyframe) for x in source.demux() if x.size]
        for start in range(0, times * own.duration, own.duration):
            for data, pts, dts, is_keyframe in packets:
                packet = av.Packet(data)
                packet.stream, packet.time_base, packet.is_keyframe = (
                    stream,
                    own.time_base,
                    is_keyframe,
                )
                packet.pts, packet.dts = pts + start, dts + start
                output.mux(packet)
    return path


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_hour_takes_the_memory_of_a_short_clip_with_as_many_sampled_frames(package, tmp_path):
    frames = np.array(list(moving_circle(210, 640, 360))) // 8 * 7 + noisy_frames(1, 640, 360) // 8
    content, peaks = encoded(frames, 30), []
    for times in (1, 517):
        file = looped(content, times, tmp_path / f"{times}.mp4")
        command = [sys.executable, "-c", PEAK, package("qwen3_vl"), file]
        peaks.append(int(subprocess.run(command, check=True, capture_output=True).stdout) << 10)
    assert file.stat().st_size > 64 << 20 and peaks[1] < 1.1 * peaks[0]
