"""Request limits. Each is checked against the request or a file header, before anything is decoded."""

MIN_SECONDS, MAX_SECONDS = 2, 15
MAX_LONG_SECONDS = 300  # a multi-window video, or an input video to extend or retake
MAX_STREAM_SECONDS = 600
MAX_WINDOW_PROMPTS = 63  # also limits a stream's prompt changes
MAX_VARIATIONS = 8
MAX_SHOTS = 64
MAX_TAKES = 32  # per shot
MIN_OUTPUT_SECONDS = 1
MIN_OUTPUT_SIDE = 16
MIN_MUSIC_GAIN, MAX_MUSIC_GAIN = -60, 12  # dB
MAX_KEYFRAMES = 32
MIN_STRENGTH = 0.05
MAX_PROMPT_CHARACTERS = 32_000
MAX_STEPS = 100
MAX_SEED = 2**64 - 1  # the largest that torch.Generator accepts
RANDOM_SEED = -1  # asks for a random seed, as in other tools
MAX_CANVAS_SIDE = 4096
MAX_ASPECT = 4  # the model was trained on aspect ratios from 1:4 to 4:1
MAX_LORAS = 8  # not counting the preset's
MAX_LORA_SCALE = 20  # absolute value
MAX_CHUNK_LATENTS = 35  # latent frames per chunk of a stream
MAX_WINDOW_CHUNKS = 16  # chunks in a stream's KV window

MAX_REFERENCES = 12
MAX_REFERENCES_BY_KIND = {"image": 9, "video": 3, "audio": 3}
MIN_REFERENCE_FRAMES = 22  # the shortest reference video that the VAE encodes
MIN_AUDIO_SECONDS = 0.5

MAX_IMAGE_BYTES = 256 * 2**20
MAX_IMAGE_PIXELS = 110_000_000
MAX_PHOTO_PIXELS = 210_000_000  # of a JPEG or HEIC; admits a 200-megapixel phone camera
MAX_FILE_BYTES = 16 * 2**30
MAX_VIDEO_PIXELS = 8192 * 4352  # 8K
MAX_FILE_SECONDS = 4 * 3600
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 4_000, 768_000
MAX_LATENTS_BYTES = 2 * 2**30
MAX_BATCH_BYTES = 64 * 2**20
