"""Posts an event to a chat: rankwatch run --on-event 'python webhook.py URL' -- COMMAND"""

import json
import sys
import urllib.request

event = json.load(sys.stdin)
text = f"{event['host']}, job {event['job']} of {event['user']}: {event['summary']}"
# Chats take <...> for links and mentions, and a job's text must stay text.
for plain, escaped in (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;")):
    text = text.replace(plain, escaped)
request = urllib.request.Request(
    sys.argv[1], json.dumps({"text": text}).encode(), {"Content-Type": "application/json"}
)
urllib.request.urlopen(request, timeout=20).close()
