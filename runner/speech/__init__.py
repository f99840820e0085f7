"""From a recording to segments. The stages pass immutable values forward; `pipeline` joins them.

Samples are counted on the recording's clock, and so are a `Segment`'s seconds. A `Draft`'s seconds
are on its window's clock, which has the long silences taken out.

vad          which chunks of audio are speech, by `silero`; and by `sound`, which may be song
packing      speech packed into windows of up to 30 s
windows      a window, and the way from its clock back to the recording's
gain, mel    a window as the encoder takes it
language     which language each phrase is in
decoding     its tokens, with the fallback to higher temperatures
drafts       those tokens split into segments
align, words when each word was spoken, by DTW over the cross-attention
coverage     whether the text accounts for the audio, with `evidence` against habit
placing      drafts onto the recording's clock, clear of silences
skipped      what gave no text
progress     segments in order, and what resuming needs
thresholds   the constants of all these
sequential   OpenAI's algorithm, in place of vad and packing
diarize      who spoke when, by `speaker_models`, `fbank` and `clustering`
speakers     that as a first pass, and then a speaker for each word
script       a finished transcript's times given to a script, by `matching` and `pauses`

A `Transcriber` runs the stages on one recording, and a `Scheduler` gives several one engine.
With cores to spare, the stages before the model run `ahead` of it in threads.
"""
