"""Components of ASM, EHT and SC."""
