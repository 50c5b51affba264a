"""Files and Hub ids, to conversations, to tokens."""
