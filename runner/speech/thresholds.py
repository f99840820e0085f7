"""The default mode's constants, each with its reason. `make accuracy` measures a change to one."""

# Sound that the voice detector (VAD) rejects

# Hiss and hum vary by under 1 dB in a band; song, and speech in noise as loud, by 2 dB or more.
STEADY_DB = 1.5
LEAST_SOUND_S = 1.0  # longer than a cough or a breath, and no longer than a window's margin
FAINTEST_SOUND_DB = -55.0  # a quiet room is below this
SOUND_BELOW_SPEECH_DB = 15.0  # what is further below the talk is its background

# Phrases

LEAST_PAUSE_S = 0.25  # the detector's gaps between words are shorter
LONGEST_PHRASE_S = 12.0  # a longer one is cut, since it may hold two languages or a loop

# Languages

LEAST_LANGUAGE_S = 2.0  # of speech; from less, the model often names a wrong language
# Shown at each end of a phrase. Cut close, 15 phrases of 73 were misnamed, and with this, 3.
LANGUAGE_MARGIN_S = 0.3
# How many times likelier than those already heard a new language must be. Accented English is
# taken for others by smaller odds, and true foreign speech wins by over 100.
NEW_LANGUAGE_ODDS = 20.0
MIXED_SHARE = 0.1  # a window of two languages gives the lesser at least this probability
SURE_OF_LANGUAGE = 0.5  # a language counts as heard from this probability
# In a window of several languages, a phrase is drawn towards its neighbours'. Below this
# probability it does not join them, and is asked about alone.
CLEAR_OF_NEIGHBOURS = 0.8

# Whether the text accounts for the audio

LEAST_REST_S = 0.3  # of speech after an opening timestamp, for the model to be held to going on
TIMESTAMP_SLACK_S = 0.3  # segment and word times are good to about this
LEAST_HOLE_S = 0.5  # of uncovered speech: one short word
LEAST_SOUND_HOLE_S = 4.0  # of uncovered sound beside sung words: one line
# Text tokens a second of speech. Reading gives 3 to 6, so less is a phrase missed or said twice.
SPARSE = 2.6
DENSE = 7.0  # words a second of sound: faster than anyone speaks
MORE_TEXT = 1.2  # a retry replaces sparse text only if it has this many times as much
LEAST_SPEECH_SHARE = 0.3  # of a segment's time; with less, it must be sure of itself
# Of a token, on average: OpenAI's threshold for a failed decoding. Lyrics are above it, and what
# is hallucinated over music is below -1.4 until it begins to repeat.
UNSURE_LOGPROB = -1.0
DOUBTFUL_LOGPROB = -0.8  # of a word, on average; enough to drop text that its audio has no room for
LEAST_SUNG_WORDS = 3  # music alone draws a confident "you" or "Thank you"
# How much likelier than over silence a token must be, in nats, where little speech is under it.
# Stock phrases such as "Thanks for watching" are nearly as likely over silence.
LEAST_EVIDENCE = 2.0
BRIEF_RETRY_S = 1.5  # of speech; a retry with less is often a breath, and draws stock phrases too
MOST_RETRIES = 2  # one inside another: each costs an encoder pass
LEAST_ADVANCE_S = 2.0  # going on from this far into a window does not count as a retry

# Prompts

LEAST_AGREEMENT = 0.7  # of words with the unprompted text, where the text echoes the prompt
LONGEST_PROMPTED_S = 7.0  # a prompt draws long segments, which are split at sentence ends

# Times and reports

LEAST_SILENCE_S = 1.0  # no word lasts across one
SHORTEST_SPEECH_S = 0.16  # the detector takes some clicks for speech, but for less than this
SHORTEST_WORD_MS = 20  # one step of the alignment
LEAST_SKIPPED_S = 1.0  # shorter stretches with no text are breaths and clicks
WARN_SKIPPED_SHARE = 0.25  # of all the sound
WARN_SKIPPED_S = 3.0
