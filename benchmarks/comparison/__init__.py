"""The parts of the commands that compare Warmslot's CPU engine with llama.cpp and ik_llama.cpp."""
