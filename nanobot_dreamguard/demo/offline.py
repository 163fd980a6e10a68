"""nanobot's ordinary command line, with no download of the tokenizer's vocabulary."""

lazy from nanobot.cli.entry import main

from nanobot_dreamguard.integration.stand_in_tokenizer import use_stand_in

if __name__ == "__main__":
    use_stand_in()
    main()
