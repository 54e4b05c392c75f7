"""The fields that a format can supply, and the names that logs and exports give them.

A format's rules give any of these fields as text, exactly as logged.
"""

import re
from collections.abc import Container, Iterable, Mapping
from functools import lru_cache

# Best first. Names are compared in lower case, without punctuation.
_NAMES = {
    "time": "startedat starttime startutc timestamp time ts datetime timeiso8601 timelocal "
    "timeutc timestamputc datetimeutc eventtime requestedat submittedat sentat attemptedat "
    "createdat loggedat occurredat asctime logtime edgestarttimestamp msec epoch unixtime "
    "timestampms timems realtimetimestamp timegenerated requesttimeepoch recordtimerepr tdate "
    "instantepochsecond timemillis created at when t date",
    "date": "date day",
    "url": "url urlfull fullurl requesturl requesturi urloriginal originalurl uri targeturl "
    "feedurl pageurl joburl webhookurl requestpath urlpath path endpoint clientrequesturi "
    "requrl reqoriginalurl httptarget link",
    "query": "querystring urlquery args",
    "request": "requestline request httprequest",
    "host": "httphost requesthost vhost authority urldomain clientrequesthost host servername",
    "scheme": "scheme urlscheme requestscheme",
    "method": "method requestmethod reqmethod verb clientrequestmethod",
    "status": "statuscode httpstatus responsestatus responsestatuscode responsecode "
    "resstatuscode resstatus rescode edgeresponsestatus status code",
    "outcome": "outcome result success succeeded ok jobstatus state status",
    "error": "errorclass errortype error exception err errormessage",
    "forwarded": "xforwardedfor httpxforwardedfor forwardedfor reqheadersxforwardedfor "
    "requestheadersxforwardedfor xff",
    "client": "client clientip remoteaddr remoteip remoteaddress clientaddress clientaddr "
    "clienthost sourceip srcip reqremoteaddress ip ipaddress clientid",
    "user": "remoteuser authuser authenticateduser clientusername user username userid enduserid",
    "kind": "kind jobkind jobtype jobclass class",
    "id": "jobid jid job taskid jobkey id",
    # The Elastic Common Schema counts in nanoseconds.
    "duration_ns": "eventduration durationns durationnanos latencyns elapsedns",
    "duration_us": "durationus durationmicros latencyus elapsedus",
    "duration": "durations durationseconds durationsec requesttime elapsedseconds duration "
    "elapsed latency",
    "duration_ms": "durationms elapsedms latencyms responsetimems requesttimems tookms "
    "responsetime",
    "retry_after": "retryafter senthttpretryafter headersretryafter responseheadersretryafter "
    "resheadersretryafter",
    "payload": "payload requestbody body payloadhash bodyhash payloaddigest bodysha256",
    "agent": "useragent httpuseragent useragentoriginal requestuseragent reqheadersuseragent "
    "requestheadersuseragent headersuseragent clientrequestuseragent ua",
    "referer": "referer referrer httpreferer httpreferrer requestreferrer requestreferer "
    "reqheadersreferer requestheadersreferer headersreferer clientrequestreferer",
    "work": "idempotencykey httpidempotencykey reqheadersidempotencykey "
    "requestheadersidempotencykey headersidempotencykey",
    "attempt": "attempt attemptnumber trynumber",
    "retries": "retrycount retryattempt httpxstainlessretrycount xstainlessretrycount "
    "reqheadersxstainlessretrycount requestresendcount",
    "wait": "retryin retrydelayseconds waitseconds backoffseconds",
    "request_id": "requestid reqid xrequestid httpxrequestid correlationid traceid",
    "message": "log message msg textpayload logmessage line event content renderedmessage "
    "m mt text",
}
FIELDS = tuple(_NAMES)
RULE_FIELDS = ("cause", "duration_text", "end_time", "facet", "job", "pair", "partial", "text")
"""Fields that no column is taken for by its name.

`duration_text` is read only if it has a unit. Lines with one `request_id`, URL and status are one
request unless they also have one `facet`. `partial` marks a wrapped line that goes on in the next.
"""
KEY_PREFIX = "key:"
"""Marks a column that is only there to be part of the job key."""

_ALIASES = {field: names.split() for field, names in _NAMES.items()}
# Objects that log shippers and frameworks put around the fields.
_WRAPPER = re.compile(
    r"(?:_source|@?fields|attributes|extra|data|context|record|event|jsonPayload|httpRequest"
    r"|message|msg|meta|metadata|details|properties)\."
    r"|http[._ ]?",
    re.IGNORECASE,
)
BLANKS = frozenset({"", "-", "null", "NULL", "None", "N/A", "n/a", "NA", "NaN", "\\N", "#N/A"})


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def guess_fields(names: Iterable[str], chosen: Mapping[str, str]) -> dict[str, str]:
    """Which name holds each field. The user's `chosen` names win, and an empty one drops it."""
    spelled: dict[str, str] = {}
    names = list(names)
    for name in names:
        spelled.setdefault(plain(name), name)
    for name in names:
        inner = name
        while found := _WRAPPER.match(inner):
            inner = inner[found.end() :]
            spelled.setdefault(plain(inner), name)
    if spelled.keys() & {"backendname", "frontendname", "backend", "frontend"}:
        spelled.pop("servername", None)  # HAProxy's name for one of a backend's servers
    fields = {field: spelled.get(plain(name), name) for field, name in chosen.items() if name}
    for field, aliases in _ALIASES.items():
        free = (spelled[alias] for alias in aliases if alias in spelled)
        guess = next((name for name in free if name not in fields.values()), None)
        if guess and field not in chosen:
            fields[field] = guess
    return fields


def has_url(fields: Container[str]) -> bool:
    return "url" in fields or "request" in fields


def names_a_job(fields: Mapping[str, str]) -> bool:
    """An id alone is not enough: most lines of an application's log have one."""
    return has_url(fields) or ("id" in fields and ("status" in fields or "outcome" in fields))
