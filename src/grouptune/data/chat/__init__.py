"""Turn text and chats into token ids, under any chat template."""
