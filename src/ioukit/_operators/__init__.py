"""Operations built on measures: NMS and format conversion."""
