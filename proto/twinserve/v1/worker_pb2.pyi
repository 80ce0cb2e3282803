from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("pid", "context_length", "vocab_size", "tiers", "state", "fingerprint", "page_tokens", "free_pages", "free_slots", "prefill_totals", "expert_load_imbalance")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATE_UNSPECIFIED: _ClassVar[DescribeResponse.State]
        STATE_SERVING: _ClassVar[DescribeResponse.State]
        STATE_DRAINING: _ClassVar[DescribeResponse.State]
        STATE_STALLED: _ClassVar[DescribeResponse.State]
    STATE_UNSPECIFIED: DescribeResponse.State
    STATE_SERVING: DescribeResponse.State
    STATE_DRAINING: DescribeResponse.State
    STATE_STALLED: DescribeResponse.State
    PID_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FREE_PAGES_FIELD_NUMBER: _ClassVar[int]
    FREE_SLOTS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOTALS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_LOAD_IMBALANCE_FIELD_NUMBER: _ClassVar[int]
    pid: int
    context_length: int
    vocab_size: int
    tiers: _containers.RepeatedCompositeFieldContainer[TierLoad]
    state: DescribeResponse.State
    fingerprint: str
    page_tokens: int
    free_pages: int
    free_slots: int
    prefill_totals: PrefillTotals
    expert_load_imbalance: float
    def __init__(self, pid: _Optional[int] = ..., context_length: _Optional[int] = ..., vocab_size: _Optional[int] = ..., tiers: _Optional[_Iterable[_Union[TierLoad, _Mapping]]] = ..., state: _Optional[_Union[DescribeResponse.State, str]] = ..., fingerprint: _Optional[str] = ..., page_tokens: _Optional[int] = ..., free_pages: _Optional[int] = ..., free_slots: _Optional[int] = ..., prefill_totals: _Optional[_Union[PrefillTotals, _Mapping]] = ..., expert_load_imbalance: _Optional[float] = ...) -> None: ...

class PrefillTotals(_message.Message):
    __slots__ = ("queried_tokens", "cached_tokens", "handoff_bytes", "handoff_seconds")
    QUERIED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_BYTES_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_SECONDS_FIELD_NUMBER: _ClassVar[int]
    queried_tokens: int
    cached_tokens: int
    handoff_bytes: int
    handoff_seconds: Histogram
    def __init__(self, queried_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., handoff_bytes: _Optional[int] = ..., handoff_seconds: _Optional[_Union[Histogram, _Mapping]] = ...) -> None: ...

class Histogram(_message.Message):
    __slots__ = ("bounds", "counts", "sum")
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    bounds: _containers.RepeatedScalarFieldContainer[float]
    counts: _containers.RepeatedScalarFieldContainer[int]
    sum: float
    def __init__(self, bounds: _Optional[_Iterable[float]] = ..., counts: _Optional[_Iterable[int]] = ..., sum: _Optional[float] = ...) -> None: ...

class TierLoad(_message.Message):
    __slots__ = ("role", "running", "waiting", "pages_in_use", "slots_in_use", "preemptions", "queued_tokens", "pages", "slots")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    PAGES_IN_USE_FIELD_NUMBER: _ClassVar[int]
    SLOTS_IN_USE_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    role: str
    running: int
    waiting: int
    pages_in_use: int
    slots_in_use: int
    preemptions: int
    queued_tokens: int
    pages: int
    slots: int
    def __init__(self, role: _Optional[str] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., pages_in_use: _Optional[int] = ..., slots_in_use: _Optional[int] = ..., preemptions: _Optional[int] = ..., queued_tokens: _Optional[int] = ..., pages: _Optional[int] = ..., slots: _Optional[int] = ...) -> None: ...

class RecordExpertsRequest(_message.Message):
    __slots__ = ("action",)
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTION_UNSPECIFIED: _ClassVar[RecordExpertsRequest.Action]
        ACTION_START: _ClassVar[RecordExpertsRequest.Action]
        ACTION_STOP: _ClassVar[RecordExpertsRequest.Action]
    ACTION_UNSPECIFIED: RecordExpertsRequest.Action
    ACTION_START: RecordExpertsRequest.Action
    ACTION_STOP: RecordExpertsRequest.Action
    ACTION_FIELD_NUMBER: _ClassVar[int]
    action: RecordExpertsRequest.Action
    def __init__(self, action: _Optional[_Union[RecordExpertsRequest.Action, str]] = ...) -> None: ...

class RecordExpertsResponse(_message.Message):
    __slots__ = ("recording", "layers")
    RECORDING_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    recording: bool
    layers: _containers.RepeatedCompositeFieldContainer[ExpertLayer]
    def __init__(self, recording: bool = ..., layers: _Optional[_Iterable[_Union[ExpertLayer, _Mapping]]] = ...) -> None: ...

class ExpertLayer(_message.Message):
    __slots__ = ("name", "counts", "placement")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    name: str
    counts: _containers.RepeatedScalarFieldContainer[int]
    placement: _containers.RepeatedCompositeFieldContainer[ExpertGroup]
    def __init__(self, name: _Optional[str] = ..., counts: _Optional[_Iterable[int]] = ..., placement: _Optional[_Iterable[_Union[ExpertGroup, _Mapping]]] = ...) -> None: ...

class ExpertGroup(_message.Message):
    __slots__ = ("experts",)
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    experts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, experts: _Optional[_Iterable[int]] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("request_id", "token_ids", "cache_salt", "resume_offsets", "scoring", "traceparent")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    RESUME_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    cache_salt: bytes
    resume_offsets: _containers.RepeatedScalarFieldContainer[int]
    scoring: Scoring
    traceparent: str
    def __init__(self, request_id: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[bytes] = ..., resume_offsets: _Optional[_Iterable[int]] = ..., scoring: _Optional[_Union[Scoring, _Mapping]] = ..., traceparent: _Optional[str] = ...) -> None: ...

class Scoring(_message.Message):
    __slots__ = ("next_token_id", "top_logprobs")
    NEXT_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    next_token_id: int
    top_logprobs: int
    def __init__(self, next_token_id: _Optional[int] = ..., top_logprobs: _Optional[int] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ("cached_tokens", "prompt_scores", "queue_seconds", "compute_seconds")
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_SCORES_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    cached_tokens: int
    prompt_scores: _containers.RepeatedCompositeFieldContainer[DecodeOutput]
    queue_seconds: float
    compute_seconds: float
    def __init__(self, cached_tokens: _Optional[int] = ..., prompt_scores: _Optional[_Iterable[_Union[DecodeOutput, _Mapping]]] = ..., queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("request_id", "tokens", "one_sided")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    ONE_SIDED_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    tokens: int
    one_sided: bool
    def __init__(self, request_id: _Optional[int] = ..., tokens: _Optional[int] = ..., one_sided: bool = ...) -> None: ...

class CacheFrame(_message.Message):
    __slots__ = ("kv", "state_layer", "data", "checksum", "lent", "lender")
    KV_FIELD_NUMBER: _ClassVar[int]
    STATE_LAYER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    LENT_FIELD_NUMBER: _ClassVar[int]
    LENDER_FIELD_NUMBER: _ClassVar[int]
    kv: TokenRange
    state_layer: int
    data: bytes
    checksum: int
    lent: MemoryRange
    lender: bytes
    def __init__(self, kv: _Optional[_Union[TokenRange, _Mapping]] = ..., state_layer: _Optional[int] = ..., data: _Optional[bytes] = ..., checksum: _Optional[int] = ..., lent: _Optional[_Union[MemoryRange, _Mapping]] = ..., lender: _Optional[bytes] = ...) -> None: ...

class MemoryRange(_message.Message):
    __slots__ = ("address", "size")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    address: int
    size: int
    def __init__(self, address: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class TokenRange(_message.Message):
    __slots__ = ("start", "count")
    START_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    start: int
    count: int
    def __init__(self, start: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class DecodeCommand(_message.Message):
    __slots__ = ("adds", "cancels")
    ADDS_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    adds: _containers.RepeatedCompositeFieldContainer[AddRequest]
    cancels: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, adds: _Optional[_Iterable[_Union[AddRequest, _Mapping]]] = ..., cancels: _Optional[_Iterable[int]] = ...) -> None: ...

class AddRequest(_message.Message):
    __slots__ = ("request_id", "token_ids", "prompt_length", "max_tokens", "stop_token_ids", "choice", "prefill_address", "traceparent")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    prompt_length: int
    max_tokens: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    choice: TokenChoice
    prefill_address: str
    traceparent: str
    def __init__(self, request_id: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., prompt_length: _Optional[int] = ..., max_tokens: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., choice: _Optional[_Union[TokenChoice, _Mapping]] = ..., prefill_address: _Optional[str] = ..., traceparent: _Optional[str] = ...) -> None: ...

class TokenChoice(_message.Message):
    __slots__ = ("temperature", "top_p", "top_k", "seed", "top_logprobs", "min_p", "ignores_logprobs", "shaping")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    IGNORES_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SHAPING_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_p: float
    top_k: int
    seed: int
    top_logprobs: int
    min_p: float
    ignores_logprobs: bool
    shaping: Shaping
    def __init__(self, temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., seed: _Optional[int] = ..., top_logprobs: _Optional[int] = ..., min_p: _Optional[float] = ..., ignores_logprobs: bool = ..., shaping: _Optional[_Union[Shaping, _Mapping]] = ...) -> None: ...

class Shaping(_message.Message):
    __slots__ = ("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "min_tokens", "grammar")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    min_tokens: int
    grammar: str
    def __init__(self, presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., min_tokens: _Optional[int] = ..., grammar: _Optional[str] = ...) -> None: ...

class DecodeStep(_message.Message):
    __slots__ = ("outputs",)
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[DecodeOutput]
    def __init__(self, outputs: _Optional[_Iterable[_Union[DecodeOutput, _Mapping]]] = ...) -> None: ...

class DecodeOutput(_message.Message):
    __slots__ = ("request_id", "position", "token_id", "logprob", "top_token_ids", "top_logprobs", "ending", "error")
    class Ending(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ENDING_UNSPECIFIED: _ClassVar[DecodeOutput.Ending]
        ENDING_STOP: _ClassVar[DecodeOutput.Ending]
        ENDING_LENGTH: _ClassVar[DecodeOutput.Ending]
        ENDING_PREEMPTED: _ClassVar[DecodeOutput.Ending]
        ENDING_FAILED: _ClassVar[DecodeOutput.Ending]
        ENDING_INVALID: _ClassVar[DecodeOutput.Ending]
    ENDING_UNSPECIFIED: DecodeOutput.Ending
    ENDING_STOP: DecodeOutput.Ending
    ENDING_LENGTH: DecodeOutput.Ending
    ENDING_PREEMPTED: DecodeOutput.Ending
    ENDING_FAILED: DecodeOutput.Ending
    ENDING_INVALID: DecodeOutput.Ending
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ENDING_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    position: int
    token_id: int
    logprob: float
    top_token_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    ending: DecodeOutput.Ending
    error: str
    def __init__(self, request_id: _Optional[int] = ..., position: _Optional[int] = ..., token_id: _Optional[int] = ..., logprob: _Optional[float] = ..., top_token_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., ending: _Optional[_Union[DecodeOutput.Ending, str]] = ..., error: _Optional[str] = ...) -> None: ...
