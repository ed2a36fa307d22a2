// Takes a conversation from the forms that OpenAI's clients send to the prompt that a chat template makes of it.
#pragma once

#include "protocol/prompter.h"
#include "protocol/request.h"
#include "text/chat_template.h"

namespace tessera::protocol {

// Checks each message, joins its text parts, and drops its null members. A content that is left out becomes empty.
Json normalize_messages(const Json& messages);

// A prompt without its token ids.
Prompt render_chat(const Chat& chat, const ChatTemplate& chat_template);

}  // namespace tessera::protocol
