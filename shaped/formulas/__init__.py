"""The mathematics: each op's value and derivative, written once over symbolic scalars."""
