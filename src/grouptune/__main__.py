from grouptune.commands import main

main()
